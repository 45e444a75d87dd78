"""A seeded simulation of the real core, with a fake worker and random clients."""
