"""Serves one folder over SFTP on loopback: python sftp_server.py PORT FOLDER USER PASSWORD"""

import asyncio
import sys

import asyncssh

PORT, FOLDER, USER, PASSWORD = sys.argv[1:]


class Login(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == (USER, PASSWORD)


async def serve():
    await asyncssh.listen(
        "127.0.0.1",
        int(PORT),
        server_factory=Login,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=FOLDER.encode()),
    )
    await asyncio.Event().wait()


asyncio.run(serve())
