CREATE TABLE mqtt_sessions (
    id INTEGER PRIMARY KEY,
    user_id INTEGER NOT NULL, -- 0 for clients without a login
    client_id TEXT NOT NULL,
    expiry INTEGER NOT NULL, -- seconds that it lasts after its client has left
    expires_at INTEGER, -- NULL while the client is connected
    sent_through INTEGER NOT NULL, -- no backlog entry with a higher id has been sent
    will_delay INTEGER NOT NULL, -- seconds
    will_lifetime INTEGER, -- seconds, counted from when it is published
    will_at INTEGER, -- set while a will waits out its delay
    will BLOB,
    UNIQUE (client_id, user_id)
) STRICT;
CREATE INDEX mqtt_sessions_by_user ON mqtt_sessions (user_id);
CREATE INDEX mqtt_sessions_by_expiry ON mqtt_sessions (expires_at);
CREATE INDEX mqtt_sessions_by_will ON mqtt_sessions (will_at) WHERE will_at IS NOT NULL;

CREATE TABLE mqtt_subscriptions (
    session_id INTEGER NOT NULL,
    filter TEXT NOT NULL, -- as the client wrote it, with any $share/NAME/ in front
    options INTEGER NOT NULL, -- the options byte of SUBSCRIBE
    identifier INTEGER,
    replay_from TEXT, -- the topic at which an unfinished replay of retained messages goes on
    position INTEGER, -- how far it has read, where a module serves it
    PRIMARY KEY (session_id, filter)
) STRICT, WITHOUT ROWID;

-- Packet ids of QoS 2 messages that were taken from the client and that it has not released.
CREATE TABLE mqtt_received (
    session_id INTEGER NOT NULL,
    packet_id INTEGER NOT NULL,
    PRIMARY KEY (session_id, packet_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE mqtt_groups (
    id INTEGER PRIMARY KEY,
    filter TEXT NOT NULL UNIQUE -- $share/NAME/FILTER
) STRICT;

-- A backlog has the id of its session or group.
CREATE TABLE mqtt_backlogs (
    id INTEGER PRIMARY KEY,
    length INTEGER NOT NULL -- its rows in mqtt_entries
) STRICT;

-- Backlogs that have ended, while their entries are deleted in slices.
CREATE TABLE mqtt_discarded (id INTEGER PRIMARY KEY) STRICT;

CREATE TABLE mqtt_entries (
    backlog_id INTEGER NOT NULL,
    id INTEGER NOT NULL,
    qos INTEGER NOT NULL,
    released INTEGER NOT NULL, -- 1 once the client has answered a QoS 2 message with PUBREC
    delivery BLOB NOT NULL, -- the retain flag and the subscription identifiers
    expires_at INTEGER,
    size INTEGER NOT NULL,
    message_id INTEGER, -- a large message is in mqtt_messages, once for all its entries
    message BLOB,
    PRIMARY KEY (backlog_id, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX mqtt_entries_by_message ON mqtt_entries (message_id) WHERE message_id IS NOT NULL;
CREATE INDEX mqtt_entries_by_expiry ON mqtt_entries (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE mqtt_messages (
    id INTEGER PRIMARY KEY,
    message BLOB NOT NULL
) STRICT;

-- Changes to backlogs that are committed but may not be in the tables above yet, one row for each commit.
CREATE TABLE mqtt_journal (
    id INTEGER PRIMARY KEY,
    records BLOB NOT NULL
) STRICT;
