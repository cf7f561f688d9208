"""The ckptmgr command."""
