-- Queues, their dead-letter lists, mailboxes and topics of posts.
CREATE TABLE queues (
    id INTEGER PRIMARY KEY,
    address TEXT NOT NULL UNIQUE, -- $queue/NAME, $dead/NAME, $mailbox/USER or $posts/NAME
    shelf INTEGER NOT NULL, -- what its jobs are filed under; a purge takes a new one
    user_id INTEGER, -- who created it, or whose mailbox it is
    settings TEXT NOT NULL, -- JSON
    created_at INTEGER NOT NULL,
    changed_at INTEGER NOT NULL,
    waiting INTEGER NOT NULL, -- how many jobs it has in the states 0 and 1,
    delayed INTEGER NOT NULL, -- in 2,
    leased INTEGER NOT NULL -- and in 3
) STRICT;

-- Jobs, mail and posts. A row is one job, or a run of small ones that were added together and are in the same state.
CREATE TABLE queue_jobs (
    shelf INTEGER NOT NULL,
    position INTEGER NOT NULL, -- its id at first, and a new one when it moves to the end of a queue
    id INTEGER NOT NULL,
    state INTEGER NOT NULL, -- 0 ready, 1 parked (behind its group, dead, or a post), 2 delayed, 3 leased
    due_at INTEGER, -- when its delay or lease ends
    attempts INTEGER NOT NULL,
    lease INTEGER NOT NULL, -- the id of its latest lease, or 0
    group_name TEXT,
    created_at INTEGER NOT NULL,
    first_taken_at INTEGER,
    expires_at INTEGER,
    source TEXT, -- the queue that it died in
    error TEXT, -- and why
    size INTEGER NOT NULL,
    members BLOB, -- for a run: each job's id as an offset from the first, and its size
    content BLOB, -- NULL if it is in queue_contents
    PRIMARY KEY (shelf, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX queue_jobs_ready ON queue_jobs (shelf, state, position) WHERE state = 0;
CREATE INDEX queue_jobs_by_due ON queue_jobs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX queue_jobs_by_expiry ON queue_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX queue_jobs_by_group ON queue_jobs (shelf, group_name, position) WHERE group_name IS NOT NULL;
CREATE INDEX queue_jobs_leased_by_group ON queue_jobs (shelf, group_name, state)
    WHERE group_name IS NOT NULL AND state = 3;

CREATE TABLE queue_contents (
    id INTEGER PRIMARY KEY,
    content BLOB NOT NULL
) STRICT;

-- Shelves of purged and deleted queues, while their jobs are deleted in slices.
CREATE TABLE queue_discarded (shelf INTEGER PRIMARY KEY) STRICT;

CREATE TABLE queue_keys (
    key BLOB PRIMARY KEY, -- a digest of the queue's id and the job's idempotency key
    job_id INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX queue_keys_by_expiry ON queue_keys (expires_at);

-- Named subscriptions to topics of posts.
CREATE TABLE queue_subscriptions (
    queue_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    position INTEGER NOT NULL, -- the last post that was acknowledged
    PRIMARY KEY (queue_id, user_id, name)
) STRICT, WITHOUT ROWID;

-- SQS keys. Checking a signature needs the secret itself.
CREATE TABLE queue_credentials (
    user_id INTEGER PRIMARY KEY,
    access_key TEXT NOT NULL,
    secret TEXT NOT NULL
) STRICT;
