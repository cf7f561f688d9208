"""Live objects to typed trees and tensors.

- `capture`: the entry point, which takes this rank's state.
- `encode`: the walk over values, which calls their handlers.
- `tensor_list`: names the tensors, and finds the tied ones.
- `roles`: finds the buffers behind wrappers, and the tensors that DDP ignores.
- `merge`: joins the trees of all ranks into one.
"""
