-- The follower protocol's checkpoint. Its ids are unsigned, and stored with the same bits.
CREATE TABLE relay_stream (next_sequence INTEGER NOT NULL) STRICT;
INSERT INTO relay_stream VALUES (1);

CREATE TABLE relay_edges (
    followed INTEGER NOT NULL,
    follower INTEGER NOT NULL,
    PRIMARY KEY (followed, follower)
) STRICT, WITHOUT ROWID;

-- An event is stored once. A timeline is put together when it is read.
CREATE TABLE feed_events (
    id INTEGER PRIMARY KEY,
    from_id INTEGER NOT NULL,
    to_id INTEGER, -- a user, 0 for everybody, or NULL for the followers of from_id
    kind INTEGER NOT NULL, -- 0 follow, 2 private, 3 status, 4 broadcast, 5 the removal of another event
    json TEXT NOT NULL
) STRICT;
CREATE INDEX feed_events_by_author ON feed_events (from_id, to_id, id);
CREATE INDEX feed_events_by_receiver ON feed_events (to_id, id) WHERE to_id IS NOT NULL;

-- A follower gets the statuses whose ids lie between since_id and until_id.
CREATE TABLE feed_follows (
    follower INTEGER NOT NULL,
    followed INTEGER NOT NULL,
    since_id INTEGER NOT NULL,
    until_id INTEGER NOT NULL, -- the largest integer while it lasts
    PRIMARY KEY (follower, followed, until_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX feed_follows_by_followed ON feed_follows (followed, follower, until_id, since_id);

CREATE TABLE feed_blocks (
    user_id INTEGER NOT NULL,
    blocked INTEGER NOT NULL,
    PRIMARY KEY (user_id, blocked)
) STRICT, WITHOUT ROWID;
