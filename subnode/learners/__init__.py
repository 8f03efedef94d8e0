"""The learners that train on a subnode: supervised, reinforcement and echo."""
