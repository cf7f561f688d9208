"""Typed trees and tensors into live objects, or into new ones."""
