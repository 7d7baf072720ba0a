"""`hpcsim fit`."""
