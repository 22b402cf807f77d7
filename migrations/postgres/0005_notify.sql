-- What rules have accepted.
CREATE TABLE notify_events (
    id BIGINT PRIMARY KEY,
    rule TEXT COLLATE "C" NOT NULL,
    time BIGINT NOT NULL,
    due_at BIGINT, -- NULL once every recipient is resolved
    progress TEXT COLLATE "C" NOT NULL, -- JSON: how far that has come
    entry TEXT COLLATE "C" NOT NULL, -- JSON: what inboxes show
    record TEXT COLLATE "C" NOT NULL -- JSON: the event, its recipients and its text
);
CREATE INDEX notify_events_by_rule ON notify_events (rule, id);
CREATE INDEX notify_events_by_due ON notify_events (due_at, id) WHERE due_at IS NOT NULL;

-- Who caused an event, or one that a digest lists. It is erased with them.
CREATE TABLE notify_actors (
    event_id BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    PRIMARY KEY (event_id, user_id)
);

CREATE TABLE notify_inbox (
    user_id BIGINT NOT NULL,
    id BIGINT NOT NULL,
    event_id BIGINT NOT NULL,
    state BIGINT NOT NULL, -- 0 unread, 1 read, 2 dismissed
    PRIMARY KEY (user_id, id)
);
CREATE INDEX notify_inbox_by_event ON notify_inbox (event_id, user_id);

CREATE TABLE notify_deliveries (
    id BIGINT PRIMARY KEY,
    notifier TEXT COLLATE "C" NOT NULL,
    event_id BIGINT NOT NULL,
    user_id BIGINT NOT NULL, -- 0 for a place
    state BIGINT NOT NULL, -- 0 pending, 1 held by quiet hours, 2 sent, 3 failed, 4 skipped
    attempts BIGINT NOT NULL,
    due_at BIGINT, -- in the states 0 and 1
    changed_at BIGINT NOT NULL,
    reason TEXT COLLATE "C"
);
CREATE INDEX notify_deliveries_by_due ON notify_deliveries (notifier, due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX notify_deliveries_by_event ON notify_deliveries (event_id, user_id);
CREATE INDEX notify_deliveries_held ON notify_deliveries (user_id) WHERE state = 1;
CREATE INDEX notify_deliveries_failed ON notify_deliveries (state, id) WHERE state = 3;

CREATE TABLE notify_timers (
    id BYTEA PRIMARY KEY, -- a digest of its scope and of whom it is for
    scope BYTEA NOT NULL, -- a digest of its kind, rule and key
    kind BIGINT NOT NULL, -- 0 cooldown, 1 digest, 2 delay, 3 silence, 4 a retained value that has been told
    rule TEXT COLLATE "C" NOT NULL,
    due_at BIGINT NOT NULL,
    number BIGINT NOT NULL, -- from the counter of ids, or the digest of a retained value
    actor_id BIGINT,
    record TEXT COLLATE "C" -- for a delay or a silence: the event that waits
);
CREATE INDEX notify_timers_by_scope ON notify_timers (scope);
CREATE INDEX notify_timers_by_due ON notify_timers (due_at);

-- Events that wait for their digest.
CREATE TABLE notify_gathered (
    due_at BIGINT NOT NULL,
    digest BIGINT NOT NULL, -- its timer's number
    user_id BIGINT NOT NULL, -- 0 for a place,
    place TEXT COLLATE "C" NOT NULL, -- and then its notifier
    event_id BIGINT NOT NULL,
    PRIMARY KEY (due_at, digest, user_id, place, event_id)
);

CREATE TABLE notify_subscriptions (
    rule TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL, -- empty for the rule as a whole
    user_id BIGINT NOT NULL,
    by_manager BIGINT NOT NULL,
    PRIMARY KEY (rule, key, user_id)
);
CREATE INDEX notify_subscriptions_by_user ON notify_subscriptions (user_id, rule, key);

CREATE TABLE notify_preferences (
    user_id BIGINT PRIMARY KEY,
    preferences TEXT COLLATE "C" NOT NULL -- JSON
);

-- Keys that the daemon makes for itself.
CREATE TABLE notify_secrets (
    name TEXT COLLATE "C" PRIMARY KEY,
    secret BYTEA NOT NULL
);

CREATE TABLE ntfy_messages (
    position BIGINT PRIMARY KEY,
    id TEXT COLLATE "C" NOT NULL,
    topic TEXT COLLATE "C" NOT NULL,
    time BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    json TEXT COLLATE "C" NOT NULL
);
CREATE INDEX ntfy_messages_by_id ON ntfy_messages (id);
CREATE INDEX ntfy_messages_by_topic ON ntfy_messages (topic, position, time);

CREATE TABLE ntfy_scheduled (
    id TEXT COLLATE "C" PRIMARY KEY,
    topic TEXT COLLATE "C" NOT NULL,
    sequence_id TEXT COLLATE "C" NOT NULL,
    due_at BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    hops BIGINT NOT NULL,
    json TEXT COLLATE "C" NOT NULL
);
CREATE INDEX ntfy_scheduled_by_due ON ntfy_scheduled (due_at);
CREATE INDEX ntfy_scheduled_by_topic ON ntfy_scheduled (topic, sequence_id);

CREATE TABLE ntfy_files (
    key TEXT COLLATE "C" PRIMARY KEY,
    user_id BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    media_type TEXT COLLATE "C" NOT NULL,
    size BIGINT NOT NULL,
    content BYTEA NOT NULL
);
CREATE INDEX ntfy_files_by_expiry ON ntfy_files (expires_at);
CREATE INDEX ntfy_files_by_user ON ntfy_files (user_id, size);
