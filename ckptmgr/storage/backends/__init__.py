"""What each kind of store can do, behind one narrow interface."""
