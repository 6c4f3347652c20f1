"""What the three jobs share to run on mmengine's Runner. Private."""
