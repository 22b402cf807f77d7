ALTER TABLE users ADD COLUMN display_name TEXT;

CREATE TABLE chat_rooms (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    settings TEXT NOT NULL, -- JSON
    created_at INTEGER NOT NULL,
    cleared INTEGER NOT NULL, -- the id of its latest clear, or 0
    expired INTEGER NOT NULL -- the last event that retention took, or 0
) STRICT;

CREATE TABLE chat_members (
    room_id INTEGER NOT NULL,
    user_id INTEGER NOT NULL,
    is_moderator INTEGER NOT NULL,
    PRIMARY KEY (room_id, user_id)
) STRICT, WITHOUT ROWID;

-- Text is stored once, in its message's row, so deleting that row removes it from every replay.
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
CREATE INDEX chat_events_by_room ON chat_events (room_id, id);
CREATE INDEX chat_events_by_time ON chat_events (room_id, time, id);
CREATE INDEX chat_events_by_target ON chat_events (target, room_id, id) WHERE target IS NOT NULL;
CREATE INDEX chat_events_by_user ON chat_events (user_id) WHERE user_id IS NOT NULL;

-- Events that are cleared, expired or in a deleted room, while they are deleted in slices.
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
CREATE INDEX chat_hooks_by_room ON chat_hooks (room_id);

CREATE VIRTUAL TABLE chat_words USING fts5 (
    room, text, content = '', contentless_delete = 1, tokenize = 'unicode61 remove_diacritics 2'
);
CREATE TRIGGER chat_words_add AFTER INSERT ON chat_events WHEN new.kind = 0 BEGIN
    INSERT INTO chat_words (rowid, room, text) VALUES (new.id, new.room_id, new.text);
END;
CREATE TRIGGER chat_words_edit AFTER UPDATE OF text ON chat_events BEGIN
    UPDATE chat_words SET room = new.room_id, text = new.text WHERE rowid = new.id;
END;
CREATE TRIGGER chat_words_remove AFTER DELETE ON chat_events WHEN old.kind = 0 BEGIN
    DELETE FROM chat_words WHERE rowid = old.id;
END;
