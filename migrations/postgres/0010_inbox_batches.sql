-- Finds an event's inbox entries, at a fraction of what an index on them costs a wide event.
CREATE TABLE notify_batches (
    event_id BIGINT NOT NULL,
    first_id BIGINT NOT NULL, -- of the entries, whose ids follow each other
    user_ids BYTEA NOT NULL, -- 8 bytes for each entry
    PRIMARY KEY (event_id, first_id)
);

INSERT INTO notify_batches SELECT event_id, id, int8send(user_id) FROM notify_inbox;
DROP INDEX notify_inbox_by_event;
