"""What changes a batch's state without a driver: cleaning, and ending a dead driver's attempts."""
