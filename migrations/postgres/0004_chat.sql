ALTER TABLE users ADD COLUMN display_name TEXT COLLATE "C";

CREATE TABLE chat_rooms (
    id BIGINT PRIMARY KEY,
    name TEXT COLLATE "C" NOT NULL UNIQUE,
    settings TEXT COLLATE "C" NOT NULL, -- JSON
    created_at BIGINT NOT NULL,
    cleared BIGINT NOT NULL, -- the id of its latest clear, or 0
    expired BIGINT NOT NULL -- the last event that retention took, or 0
);

CREATE TABLE chat_members (
    room_id BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    is_moderator BIGINT NOT NULL,
    PRIMARY KEY (room_id, user_id)
);

-- Text is stored once, in its message's row, so deleting that row removes it from every replay.
CREATE TABLE chat_events (
    id BIGINT PRIMARY KEY,
    room_id BIGINT NOT NULL,
    kind BIGINT NOT NULL, -- 0 message, 1 edit, 2 remove, 3 clear, 4 erase
    target BIGINT, -- the message that is replied to, edited or removed, or the user who is erased
    time BIGINT NOT NULL, -- never less than that of the room's event before
    user_id BIGINT,
    text TEXT COLLATE "C",
    data TEXT COLLATE "C", -- JSON
    hook TEXT COLLATE "C", -- the name of the webhook that posted it
    edited_at BIGINT
);
CREATE INDEX chat_events_by_room ON chat_events (room_id, id);
CREATE INDEX chat_events_by_time ON chat_events (room_id, time, id);
CREATE INDEX chat_events_by_target ON chat_events (target, room_id, id) WHERE target IS NOT NULL;
CREATE INDEX chat_events_by_user ON chat_events (user_id) WHERE user_id IS NOT NULL;

-- Events that are cleared, expired or in a deleted room, while they are deleted in slices.
CREATE TABLE chat_trash (
    room_id BIGINT PRIMARY KEY,
    through BIGINT NOT NULL
);

CREATE TABLE chat_reads (
    room_id BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    position BIGINT NOT NULL,
    PRIMARY KEY (room_id, user_id)
);

CREATE TABLE chat_hooks (
    id BIGINT PRIMARY KEY,
    room_id BIGINT NOT NULL,
    user_id BIGINT NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    digest BYTEA NOT NULL UNIQUE -- of its secret
);
CREATE INDEX chat_hooks_by_room ON chat_hooks (room_id);

CREATE INDEX chat_words ON chat_events USING gin (to_tsvector('simple', text COLLATE "default"));
