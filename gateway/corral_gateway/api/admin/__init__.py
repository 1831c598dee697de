"""The routes and the status page of the admin port."""
