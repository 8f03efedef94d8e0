"""The emulated radio network: geometry, path loss, fading, rates and mobility."""
