PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE _sqlx_migrations (
    version BIGINT PRIMARY KEY,
    description TEXT NOT NULL,
    installed_on TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
    success BOOLEAN NOT NULL,
    checksum BLOB NOT NULL,
    execution_time BIGINT NOT NULL
);
INSERT INTO _sqlx_migrations VALUES(1,'0001_core','2027-01-02 12:50:12',1,X'9a74fa524c758e521785a4c07b25a3c0f721a05651c86b2fc5b12fe665d58aa13949bfe4c26d6897212444d146af4ed8',934463);
INSERT INTO _sqlx_migrations VALUES(2,'0002_mqtt','2027-01-02 12:50:12',1,X'da8c2a0bdf155cd05327702e3034ff7f194d21848a5cec6a27fd76e1b6a6312ec54a7dfaccd058019a3108283ebb42a6',1127773);
INSERT INTO _sqlx_migrations VALUES(3,'0003_queue','2027-01-02 12:50:12',1,X'a66fe065af4b0a3c3730a74b395f29e73101726598c2d49aaf4c9b2661d45739140ac18f43a93cf05c6dcb7f3e61eb71',1051499);
INSERT INTO _sqlx_migrations VALUES(4,'0004_chat','2027-01-02 12:50:12',1,X'7dea626cd7e543f46416d3c70b7d9be4cf000a075e3747d6ab1b538a4c779e49eaa40a1b673d2955693fc4f5caac57f8',1691650);
CREATE TABLE counter (last_id INTEGER NOT NULL) STRICT;
INSERT INTO counter VALUES(36);
CREATE TABLE users (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    password_hash TEXT,
    email TEXT,
    roles TEXT NOT NULL, -- a JSON list of names
    created_at INTEGER NOT NULL
, display_name TEXT) STRICT;
INSERT INTO users VALUES(1,'admin',NULL,NULL,'["admin"]',1798894212981,NULL);
INSERT INTO users VALUES(3,'ana','$argon2id$v=19$m=19456,t=2,p=1$59ckzMTPaDnFXHfQcL+BYQ$b+FCeMe0Ii6akkiUxSo6Bm7G4KpHdahaYgjKvALj/qg','ana@example.org','["device","member"]',1798894214004,NULL);
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY,
    user_id INTEGER NOT NULL,
    digest BLOB NOT NULL, -- SHA-256 of the token
    label TEXT,
    created_at INTEGER NOT NULL
) STRICT;
INSERT INTO tokens VALUES(2,1,X'153c54dee5d6008c59d08ef63d2a8b196bac9fb6c384ffd7972824d4604b3944','admin.token',1798894212981);
INSERT INTO tokens VALUES(4,3,X'3df9889a2de98d2fb2547b8356f9442dbf07113dec823cae0a3442d1b5bf0773','phone',1798894214015);
INSERT INTO tokens VALUES(30,3,X'5f55ef286cfa0787967a93b01d46b6a41a3fb5ad95d090b38ca8ea07e089d143',NULL,1798894214293);
CREATE TABLE idempotency (
    key BLOB PRIMARY KEY, -- a digest of the user's id and their key
    request BLOB NOT NULL, -- a digest of the request
    answer TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE TABLE retained (
    topic TEXT PRIMARY KEY,
    expires_at INTEGER,
    message BLOB NOT NULL
) STRICT;
INSERT INTO retained VALUES('kept',NULL,X'05000400000000000000076b6570744772c3bcc39f65');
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
INSERT INTO mqtt_sessions VALUES(5,3,'kitchen',3155760000,4954654214043,0,0,NULL,NULL,NULL);
INSERT INTO mqtt_sessions VALUES(6,3,'member',3155760000,4954654214048,0,0,NULL,NULL,NULL);
CREATE TABLE mqtt_subscriptions (
    session_id INTEGER NOT NULL,
    filter TEXT NOT NULL, -- as the client wrote it, with any $share/NAME/ in front
    options INTEGER NOT NULL, -- the options byte of SUBSCRIBE
    identifier INTEGER,
    replay_from TEXT, -- the topic at which an unfinished replay of retained messages goes on
    position INTEGER, -- how far it has read, where a module serves it
    PRIMARY KEY (session_id, filter)
) STRICT, WITHOUT ROWID;
INSERT INTO mqtt_subscriptions VALUES(5,'home/#',1,NULL,NULL,NULL);
INSERT INTO mqtt_subscriptions VALUES(6,'$share/g/work',1,NULL,NULL,NULL);
CREATE TABLE mqtt_received (
    session_id INTEGER NOT NULL,
    packet_id INTEGER NOT NULL,
    PRIMARY KEY (session_id, packet_id)
) STRICT, WITHOUT ROWID;
CREATE TABLE mqtt_groups (
    id INTEGER PRIMARY KEY,
    filter TEXT NOT NULL UNIQUE -- $share/NAME/FILTER
) STRICT;
INSERT INTO mqtt_groups VALUES(7,'$share/g/work');
CREATE TABLE mqtt_backlogs (
    id INTEGER PRIMARY KEY,
    length INTEGER NOT NULL -- its rows in mqtt_entries
) STRICT;
INSERT INTO mqtt_backlogs VALUES(5,2);
INSERT INTO mqtt_backlogs VALUES(7,1);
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
INSERT INTO mqtt_entries VALUES(5,8,1,0,X'00',NULL,96,NULL,X'0100090000000000000007686f6d652f646f6f72696e6465786564');
INSERT INTO mqtt_entries VALUES(5,10,1,0,X'00',NULL,1089,10,NULL);
INSERT INTO mqtt_entries VALUES(7,13,1,0,X'00',NULL,90,NULL,X'0100040000000000000006776f726b736861726564');
CREATE TABLE mqtt_messages (
    id INTEGER PRIMARY KEY,
    message BLOB NOT NULL
) STRICT;
INSERT INTO mqtt_messages VALUES(10,X'01000900000000000003e8686f6d652f646f6f726c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c617267656c61726765');
CREATE TABLE mqtt_journal (
    id INTEGER PRIMARY KEY,
    records BLOB NOT NULL
) STRICT;
INSERT INTO mqtt_journal VALUES(36,X'010000000000000023010009000000000000000a686f6d652f646f6f726a6f75726e616c6c656402000000000000000500000000000000230100');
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
INSERT INTO queues VALUES(16,'$queue/work',16,1,'{"lease":30000,"max_attempts":1,"backoff":1000,"max_backoff":600000,"delay":0,"max_length":null,"lifetime":null,"deduplication_window":86400000,"dead_letter_queue":null,"sqs":{"ignores_groups":false,"attributes":{},"tags":{}}}',1798894214190,1798894214190,3,0,0);
INSERT INTO queues VALUES(19,'$dead/work',19,NULL,'{"lease":30000,"max_attempts":5,"backoff":1000,"max_backoff":600000,"delay":0,"max_length":null,"lifetime":null,"deduplication_window":86400000,"dead_letter_queue":null,"sqs":{"ignores_groups":false,"attributes":{},"tags":{}}}',1798894214223,1798894214223,1,0,0);
INSERT INTO queues VALUES(24,'$mailbox/ana',24,3,'{"lease":30000,"max_attempts":null,"backoff":0,"max_backoff":600000,"delay":0,"max_length":null,"lifetime":null,"deduplication_window":86400000,"dead_letter_queue":null,"sqs":{"ignores_groups":false,"attributes":{},"tags":{}}}',1798894214249,1798894214249,1,0,0);
INSERT INTO queues VALUES(26,'$posts/news',26,1,'{"lease":30000,"max_attempts":5,"backoff":1000,"max_backoff":600000,"delay":0,"max_length":null,"lifetime":null,"deduplication_window":86400000,"dead_letter_queue":null,"sqs":{"ignores_groups":false,"attributes":{},"tags":{}}}',1798894214259,1798894214259,1,0,0);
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
INSERT INTO queue_jobs VALUES(16,21,21,0,NULL,0,0,NULL,1798894214233,NULL,NULL,NULL,NULL,57,X'00000000001c00000001001d',X'0000000000000001000000000100000000000000000005666972737400000000000000010000000001000000000000000000067365636f6e64');
INSERT INTO queue_jobs VALUES(16,23,23,0,NULL,0,0,'g',1798894214233,NULL,NULL,NULL,NULL,30,NULL,X'000000000000000100000000010000000000000000000767726f75706564');
INSERT INTO queue_jobs VALUES(19,17,17,1,NULL,1,0,NULL,1798894214199,1798894214208,NULL,'work','its worker released it',27,NULL,X'000000000000000100000000010000000000000000000464656164');
INSERT INTO queue_jobs VALUES(24,25,25,0,NULL,0,0,NULL,1798894214249,NULL,NULL,NULL,NULL,27,NULL,X'00000000000000010000000001000000000000000000046d61696c');
INSERT INTO queue_jobs VALUES(26,27,27,1,NULL,0,0,NULL,1798894214269,NULL,4954654214269,NULL,NULL,35,NULL,X'00000000000000010000000009000004819867887d00000000000000000004706f7374');
CREATE TABLE queue_contents (
    id INTEGER PRIMARY KEY,
    content BLOB NOT NULL
) STRICT;
CREATE TABLE queue_discarded (shelf INTEGER PRIMARY KEY) STRICT;
CREATE TABLE queue_keys (
    key BLOB PRIMARY KEY, -- a digest of the queue's id and the job's idempotency key
    job_id INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE TABLE queue_subscriptions (
    queue_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    position INTEGER NOT NULL, -- the last post that was acknowledged
    PRIMARY KEY (queue_id, user_id, name)
) STRICT, WITHOUT ROWID;
CREATE TABLE queue_credentials (
    user_id INTEGER PRIMARY KEY,
    access_key TEXT NOT NULL,
    secret TEXT NOT NULL
) STRICT;
CREATE TABLE chat_rooms (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    settings TEXT NOT NULL, -- JSON
    created_at INTEGER NOT NULL,
    cleared INTEGER NOT NULL, -- the id of its latest clear, or 0
    expired INTEGER NOT NULL -- the last event that retention took, or 0
) STRICT;
INSERT INTO chat_rooms VALUES(29,'lobby','{"title":"Lobby","description":"","private":true,"opens_at":null,"closes_at":null,"history":"all","retention":null,"time_zone":null}',1798894214277,0,0);
CREATE TABLE chat_members (
    room_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    is_moderator INTEGER NOT NULL,
    PRIMARY KEY (room_id, user_id)
) STRICT, WITHOUT ROWID;
INSERT INTO chat_members VALUES(29,1,1);
INSERT INTO chat_members VALUES(29,3,0);
CREATE TABLE chat_events (
    id INTEGER PRIMARY KEY,
    room_id INTEGER NOT NULL,
    kind INTEGER NOT NULL, -- 0 message, 1 edit, 2 remove, 3 clear, 4 erase
    target INTEGER, -- the message that is replied to, edited or removed, or the user who is erased
    time INTEGER NOT NULL, -- never less than that of the room's event before
    user_id INTEGER,
    text TEXT,
    data TEXT, -- JSON
    hook TEXT, -- the name of the webhook that posted it
    edited_at INTEGER
) STRICT;
INSERT INTO chat_events VALUES(31,29,0,NULL,1798894214309,3,'edited text',NULL,NULL,1798894214330);
INSERT INTO chat_events VALUES(33,29,1,31,1798894214330,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE chat_trash (
    room_id INTEGER PRIMARY KEY,
    through INTEGER NOT NULL
) STRICT;
CREATE TABLE chat_reads (
    room_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (room_id, user_id)
) STRICT, WITHOUT ROWID;
CREATE TABLE chat_hooks (
    id INTEGER PRIMARY KEY,
    room_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    digest BLOB NOT NULL UNIQUE -- of its secret
) STRICT;
PRAGMA writable_schema=ON;
INSERT INTO sqlite_schema(type,name,tbl_name,rootpage,sql)VALUES('table','chat_words','chat_words',0,'CREATE VIRTUAL TABLE chat_words USING fts5 (
    room, text, content = '''', contentless_delete = 1, tokenize = ''unicode61 remove_diacritics 2''
)');
CREATE TABLE IF NOT EXISTS 'chat_words_data'(id INTEGER PRIMARY KEY, block BLOB);
INSERT INTO chat_words_data VALUES(1,X'010102');
INSERT INTO chat_words_data VALUES(10,X'00000000ff000001010203000201010101010101010201010202000001');
INSERT INTO chat_words_data VALUES(137438953473,X'00000022033032391f0202010566697273741f060101020104746578741f0601010304070c');
INSERT INTO chat_words_data VALUES(274877906945,X'00000023033032391f020201066564697465641f060101020104746578741f0601010304070d');
INSERT INTO chat_words_data VALUES(9007336693694464,X'0400000000000001000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000001f');
CREATE TABLE IF NOT EXISTS 'chat_words_idx'(segid, term, pgno, PRIMARY KEY(segid, term)) WITHOUT ROWID;
INSERT INTO chat_words_idx VALUES(1,X'',2);
INSERT INTO chat_words_idx VALUES(2,X'',2);
CREATE TABLE IF NOT EXISTS 'chat_words_docsize'(id INTEGER PRIMARY KEY, sz BLOB, origin INTEGER);
INSERT INTO chat_words_docsize VALUES(31,X'0102',2);
CREATE TABLE IF NOT EXISTS 'chat_words_config'(k PRIMARY KEY, v) WITHOUT ROWID;
INSERT INTO chat_words_config VALUES('version',4);
CREATE INDEX tokens_by_user ON tokens (user_id);
CREATE INDEX idempotency_by_expiry ON idempotency (expires_at);
CREATE INDEX retained_by_expiry ON retained (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX mqtt_sessions_by_user ON mqtt_sessions (user_id);
CREATE INDEX mqtt_sessions_by_expiry ON mqtt_sessions (expires_at);
CREATE INDEX mqtt_sessions_by_will ON mqtt_sessions (will_at) WHERE will_at IS NOT NULL;
CREATE INDEX mqtt_entries_by_message ON mqtt_entries (message_id) WHERE message_id IS NOT NULL;
CREATE INDEX mqtt_entries_by_expiry ON mqtt_entries (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX queue_jobs_ready ON queue_jobs (shelf, state, position) WHERE state = 0;
CREATE INDEX queue_jobs_by_due ON queue_jobs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX queue_jobs_by_expiry ON queue_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX queue_jobs_by_group ON queue_jobs (shelf, group_name, position) WHERE group_name IS NOT NULL;
CREATE INDEX queue_jobs_leased_by_group ON queue_jobs (shelf, group_name, state)
    WHERE group_name IS NOT NULL AND state = 3;
CREATE INDEX queue_keys_by_expiry ON queue_keys (expires_at);
CREATE INDEX chat_events_by_room ON chat_events (room_id, id);
CREATE INDEX chat_events_by_time ON chat_events (room_id, time, id);
CREATE INDEX chat_events_by_target ON chat_events (target, room_id, id) WHERE target IS NOT NULL;
CREATE INDEX chat_events_by_user ON chat_events (user_id) WHERE user_id IS NOT NULL;
CREATE INDEX chat_hooks_by_room ON chat_hooks (room_id);
CREATE TRIGGER chat_words_add AFTER INSERT ON chat_events WHEN new.kind = 0 BEGIN
    INSERT INTO chat_words (rowid, room, text) VALUES (new.id, new.room_id, new.text);
END;
CREATE TRIGGER chat_words_edit AFTER UPDATE OF text ON chat_events BEGIN
    UPDATE chat_words SET room = new.room_id, text = new.text WHERE rowid = new.id;
END;
CREATE TRIGGER chat_words_remove AFTER DELETE ON chat_events WHEN old.kind = 0 BEGIN
    DELETE FROM chat_words WHERE rowid = old.id;
END;
PRAGMA writable_schema=OFF;
COMMIT;
