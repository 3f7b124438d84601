"""Mail about jobs: `outbox` queues it, `letters` words it, and `sender` runs MailProg."""
