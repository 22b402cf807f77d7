-- Queues, their dead-letter lists, mailboxes and topics of posts.
CREATE TABLE queues (
    id BIGINT PRIMARY KEY,
    address TEXT COLLATE "C" NOT NULL UNIQUE, -- $queue/NAME, $dead/NAME, $mailbox/USER or $posts/NAME
    shelf BIGINT NOT NULL, -- what its jobs are filed under; a purge takes a new one
    user_id BIGINT, -- who created it, or whose mailbox it is
    settings TEXT COLLATE "C" NOT NULL, -- JSON
    created_at BIGINT NOT NULL,
    changed_at BIGINT NOT NULL,
    waiting BIGINT NOT NULL, -- how many jobs it has in the states 0 and 1,
    delayed BIGINT NOT NULL, -- in 2,
    leased BIGINT NOT NULL -- and in 3
);

-- Jobs, mail and posts. A row is one job, or a run of small ones that were added together and are in the same state.
CREATE TABLE queue_jobs (
    shelf BIGINT NOT NULL,
    position BIGINT NOT NULL, -- its id at first, and a new one when it moves to the end of a queue
    id BIGINT NOT NULL,
    state BIGINT NOT NULL, -- 0 ready, 1 parked (behind its group, dead, or a post), 2 delayed, 3 leased
    due_at BIGINT, -- when its delay or lease ends
    attempts BIGINT NOT NULL,
    lease BIGINT NOT NULL, -- the id of its latest lease, or 0
    group_name TEXT COLLATE "C",
    created_at BIGINT NOT NULL,
    first_taken_at BIGINT,
    expires_at BIGINT,
    source TEXT COLLATE "C", -- the queue that it died in
    error TEXT COLLATE "C", -- and why
    size BIGINT NOT NULL,
    members BYTEA, -- for a run: each job's id as an offset from the first, and its size
    content BYTEA, -- NULL if it is in queue_contents
    PRIMARY KEY (shelf, position)
);
CREATE INDEX queue_jobs_ready ON queue_jobs (shelf, state, position) WHERE state = 0;
CREATE INDEX queue_jobs_by_due ON queue_jobs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX queue_jobs_by_expiry ON queue_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX queue_jobs_by_group ON queue_jobs (shelf, group_name, position) WHERE group_name IS NOT NULL;
CREATE INDEX queue_jobs_leased_by_group ON queue_jobs (shelf, group_name, state)
    WHERE group_name IS NOT NULL AND state = 3;

CREATE TABLE queue_contents (
    id BIGINT PRIMARY KEY,
    content BYTEA NOT NULL
);

-- Shelves of purged and deleted queues, while their jobs are deleted in slices.
CREATE TABLE queue_discarded (shelf BIGINT PRIMARY KEY);

CREATE TABLE queue_keys (
    key BYTEA PRIMARY KEY, -- a digest of the queue's id and the job's idempotency key
    job_id BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX queue_keys_by_expiry ON queue_keys (expires_at);

-- Named subscriptions to topics of posts.
CREATE TABLE queue_subscriptions (
    queue_id BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    position BIGINT NOT NULL, -- the last post that was acknowledged
    PRIMARY KEY (queue_id, user_id, name)
);

-- SQS keys. Checking a signature needs the secret itself.
CREATE TABLE queue_credentials (
    user_id BIGINT PRIMARY KEY,
    access_key TEXT COLLATE "C" NOT NULL,
    secret TEXT COLLATE "C" NOT NULL
);
