-- What rules have accepted.
CREATE TABLE notify_events (
    id INTEGER PRIMARY KEY,
    rule TEXT NOT NULL,
    time INTEGER NOT NULL,
    due_at INTEGER, -- NULL once every recipient is resolved
    progress TEXT NOT NULL, -- JSON: how far that has come
    entry TEXT NOT NULL, -- JSON: what inboxes show
    record TEXT NOT NULL -- JSON: the event, its recipients and its text
) STRICT;
CREATE INDEX notify_events_by_rule ON notify_events (rule, id);
CREATE INDEX notify_events_by_due ON notify_events (due_at, id) WHERE due_at IS NOT NULL;

-- Who caused an event, or one that a digest lists. It is erased with them.
CREATE TABLE notify_actors (
    event_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    PRIMARY KEY (event_id, user_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE notify_inbox (
    user_id INTEGER NOT NULL,
    id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    state INTEGER NOT NULL, -- 0 unread, 1 read, 2 dismissed
    PRIMARY KEY (user_id, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX notify_inbox_by_event ON notify_inbox (event_id, user_id);

CREATE TABLE notify_deliveries (
    id INTEGER PRIMARY KEY,
    notifier TEXT NOT NULL,
    event_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL, -- 0 for a place
    state INTEGER NOT NULL, -- 0 pending, 1 held by quiet hours, 2 sent, 3 failed, 4 skipped
    attempts INTEGER NOT NULL,
    due_at INTEGER, -- in the states 0 and 1
    changed_at INTEGER NOT NULL,
    reason TEXT
) STRICT;
CREATE INDEX notify_deliveries_by_due ON notify_deliveries (notifier, due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX notify_deliveries_by_event ON notify_deliveries (event_id, user_id);
CREATE INDEX notify_deliveries_held ON notify_deliveries (user_id) WHERE state = 1;
CREATE INDEX notify_deliveries_failed ON notify_deliveries (state, id) WHERE state = 3;

CREATE TABLE notify_timers (
    id BLOB PRIMARY KEY, -- a digest of its scope and of whom it is for
    scope BLOB NOT NULL, -- a digest of its kind, rule and key
    kind INTEGER NOT NULL, -- 0 cooldown, 1 digest, 2 delay, 3 silence, 4 a retained value that has been told
    rule TEXT NOT NULL,
    due_at INTEGER NOT NULL,
    number INTEGER NOT NULL, -- from the counter of ids, or the digest of a retained value
    actor_id INTEGER,
    record TEXT -- for a delay or a silence: the event that waits
) STRICT;
CREATE INDEX notify_timers_by_scope ON notify_timers (scope);
CREATE INDEX notify_timers_by_due ON notify_timers (due_at);

-- Events that wait for their digest.
CREATE TABLE notify_gathered (
    due_at INTEGER NOT NULL,
    digest INTEGER NOT NULL, -- its timer's number
    user_id INTEGER NOT NULL, -- 0 for a place,
    place TEXT NOT NULL, -- and then its notifier
    event_id INTEGER NOT NULL,
    PRIMARY KEY (due_at, digest, user_id, place, event_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE notify_subscriptions (
    rule TEXT NOT NULL,
    key TEXT NOT NULL, -- empty for the rule as a whole
    user_id INTEGER NOT NULL,
    by_manager INTEGER NOT NULL,
    PRIMARY KEY (rule, key, user_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX notify_subscriptions_by_user ON notify_subscriptions (user_id, rule, key);

CREATE TABLE notify_preferences (
    user_id INTEGER PRIMARY KEY,
    preferences TEXT NOT NULL -- JSON
) STRICT;

-- Keys that the daemon makes for itself.
CREATE TABLE notify_secrets (
    name TEXT PRIMARY KEY,
    secret BLOB NOT NULL
) STRICT;

CREATE TABLE ntfy_messages (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    topic TEXT NOT NULL,
    time INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX ntfy_messages_by_id ON ntfy_messages (id);
CREATE INDEX ntfy_messages_by_topic ON ntfy_messages (topic, position, time);

CREATE TABLE ntfy_scheduled (
    id TEXT PRIMARY KEY,
    topic TEXT NOT NULL,
    sequence_id TEXT NOT NULL,
    due_at INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    hops INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX ntfy_scheduled_by_due ON ntfy_scheduled (due_at);
CREATE INDEX ntfy_scheduled_by_topic ON ntfy_scheduled (topic, sequence_id);

CREATE TABLE ntfy_files (
    key TEXT PRIMARY KEY,
    user_id INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    name TEXT NOT NULL,
    media_type TEXT NOT NULL,
    size INTEGER NOT NULL,
    content BLOB NOT NULL
) STRICT;
CREATE INDEX ntfy_files_by_expiry ON ntfy_files (expires_at);
CREATE INDEX ntfy_files_by_user ON ntfy_files (user_id, size);
