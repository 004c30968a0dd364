"""What ``jaxtl.plot`` draws."""
