"""Projects: a user's folders and files, indexed so that they can be searched and asked."""
