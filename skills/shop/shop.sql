-- A small, made-up sports shop. Money is in cents.

CREATE TABLE products (
    sku         TEXT PRIMARY KEY,
    name        TEXT NOT NULL,
    name_zh     TEXT NOT NULL,
    category    TEXT NOT NULL,
    price_cents INTEGER NOT NULL,
    currency    TEXT NOT NULL
);
INSERT INTO products VALUES
    ('A-100', 'Trail running shoes', '越野跑鞋', 'shoes',       8900, 'USD'),
    ('A-101', 'Road running shoes',  '公路跑鞋', 'shoes',       7900, 'USD'),
    ('A-102', 'Hiking boots',        '登山靴',   'shoes',      12900, 'USD'),
    ('B-200', 'Rain jacket',         '防雨夹克', 'clothing',   11000, 'USD'),
    ('B-201', 'Fleece jacket',       '抓绒夹克', 'clothing',    6450, 'USD'),
    ('C-300', 'Water bottle',        '运动水壶', 'accessories', 1299, 'USD'),
    ('C-301', 'Head torch',          '头灯',     'accessories', 3495, 'USD');

-- From `min_quantity` units up, each costs `percent_off` less.
CREATE TABLE discounts (
    sku          TEXT NOT NULL REFERENCES products,
    min_quantity INTEGER NOT NULL,
    percent_off  INTEGER NOT NULL,
    PRIMARY KEY (sku, min_quantity)
);
INSERT INTO discounts VALUES
    ('A-100',  5, 10),
    ('B-201',  1, 20),
    ('C-300', 10,  5),
    ('C-300', 50, 15);

-- `size` is NULL for a product that comes in one size.
CREATE TABLE stock (
    sku      TEXT NOT NULL REFERENCES products,
    store    TEXT NOT NULL,
    size     TEXT,
    quantity INTEGER NOT NULL
);
INSERT INTO stock VALUES
    ('A-100', 'london',   '41',   4),
    ('A-100', 'london',   '42',   0),
    ('A-100', 'shanghai', '41',   7),
    ('A-100', 'shanghai', '42',  12),
    ('A-101', 'london',   '42',   9),
    ('A-101', 'seattle',  '43',   3),
    ('A-102', 'seattle',  '42',   0),
    ('B-200', 'london',   'M',   15),
    ('B-200', 'seattle',  'L',    6),
    ('B-201', 'shanghai', 'M',    2),
    ('C-300', 'london',   NULL, 120),
    ('C-300', 'seattle',  NULL,  64),
    ('C-300', 'shanghai', NULL,  80),
    ('C-301', 'shanghai', NULL,   0);

CREATE TABLE orders (
    id        INTEGER PRIMARY KEY,
    placed_on TEXT NOT NULL,
    store     TEXT NOT NULL,
    status    TEXT NOT NULL
);
INSERT INTO orders VALUES
    (81, '2024-03-04', 'london',   'delivered'),
    (82, '2024-03-05', 'shanghai', 'delivered'),
    (83, '2024-03-08', 'seattle',  'refunded'),
    (84, '2024-03-11', 'shanghai', 'shipped'),
    (85, '2024-03-14', 'london',   'placed');

CREATE TABLE order_items (
    order_id    INTEGER NOT NULL REFERENCES orders,
    sku         TEXT NOT NULL REFERENCES products,
    quantity    INTEGER NOT NULL,
    total_cents INTEGER NOT NULL,
    PRIMARY KEY (order_id, sku)
);
INSERT INTO order_items VALUES
    (81, 'A-100',  1,  8900),
    (81, 'C-300',  2,  2598),
    (82, 'A-100',  5, 40050),
    (83, 'A-102',  1, 12900),
    (84, 'B-201',  1,  5160),
    (84, 'C-301',  1,  3495),
    (85, 'C-300', 10, 12340);

-- What each cart starts with. The cart skills keep their changes in their data directory.
CREATE TABLE carts (
    user     TEXT NOT NULL,
    sku      TEXT NOT NULL REFERENCES products,
    quantity INTEGER NOT NULL,
    PRIMARY KEY (user, sku)
);
INSERT INTO carts VALUES
    ('u-1', 'A-100', 1),
    ('u-1', 'C-300', 2),
    ('u-2', 'A-102', 1),
    ('u-2', 'B-200', 1);
