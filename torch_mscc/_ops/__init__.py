"""What lies behind torch_mscc.ops."""
