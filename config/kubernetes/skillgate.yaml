# The gateway's settings in the cluster. config/skillgate.yaml lists the rest.
skills: [/skills]

# The Deployment's terminationGracePeriodSeconds must be longer than these two together.
http:
  # A pod still gets new connections for a moment after it is told to stop.
  shutdown_delay: 10s
  drain_timeout: 60s

# Fits the container's memory limit, for skills that stay under about 50 MiB each.
workers:
  max: 32
