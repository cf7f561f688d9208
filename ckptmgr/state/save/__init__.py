"""Live objects to typed trees and tensors."""
