"""Save the attributes that training changes on the user's objects, and restore them."""
