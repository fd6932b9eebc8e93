-- A study as format version 1 stores it, with made-up answers. Never edit this file: every
-- release must go on reading it.
PRAGMA application_id = 1668446052;
PRAGMA user_version = 1;
CREATE TABLE settings (
    secret TEXT NOT NULL,
    workers_per_document INTEGER NOT NULL,
    documents_per_worker INTEGER,
    minutes REAL NOT NULL,
    random_order INTEGER NOT NULL,
    completion_code TEXT,
    completion_url TEXT
);
CREATE TABLE documents (
    number INTEGER PRIMARY KEY,
    task TEXT NOT NULL UNIQUE,
    answered INTEGER NOT NULL DEFAULT 0,
    title TEXT NOT NULL,
    candidates TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE TABLE assignments (
    token TEXT PRIMARY KEY,
    document INTEGER NOT NULL REFERENCES documents,
    worker TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('open', 'answered', 'late')),
    offered_at REAL NOT NULL,
    expires_at REAL NOT NULL,
    submitted_at REAL,
    shown TEXT NOT NULL,
    answer TEXT,
    UNIQUE (worker, document)
);
CREATE INDEX emptiest_first ON documents (answered, number);
CREATE INDEX holds ON assignments (document, state, expires_at);
INSERT INTO settings VALUES ('not-a-real-secret', 2, NULL, 10.0, 1, 'DONE-1', NULL);
INSERT INTO documents VALUES
    (1, 'reefs', 2, 'Reefs', '["coral reefs", "warm water"]', 'Warm water harms coral reefs.'),
    (2, 'bread', 0, '', '["wild yeast", "flour"]', 'Wild yeast lives on flour.');
INSERT INTO assignments VALUES
    ('t1', 1, 'cy', 'late', 0.0, 600.0, 900.0, '["coral reefs", "warm water"]', '[]'),
    ('t2', 1, 'ann', 'answered', 700.0, 1300.0, 760.0, '["warm water", "coral reefs"]',
        '[["coral reefs", 2], ["ocean warming", null]]'),
    ('t3', 1, 'bo', 'answered', 710.0, 1310.0, 800.0, '["coral reefs", "warm water"]',
        '[["coral reefs", 1], ["warm water", -1]]'),
    ('t4', 2, 'ann', 'open', 760.0, 1360.0, NULL, '["flour", "wild yeast"]', NULL);
