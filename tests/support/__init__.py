"""What tests share: devices, assertions, and small models of many kinds."""
