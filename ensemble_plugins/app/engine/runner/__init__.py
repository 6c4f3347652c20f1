"""mmengine's Runner, and the device and process that it runs in."""
