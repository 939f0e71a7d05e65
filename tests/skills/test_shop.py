import tempfile
import unittest
from pathlib import Path
from unittest import mock

from support import load

sql = load("skills/sql_query")
stock = load("skills/inventory/stock")
price = load("skills/inventory/price")
FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def query(text, params=(), limit=100):
    return sql.run({"query": text, "params": list(params), "limit": limit})


class SqlQuery(unittest.TestCase):
    def test_values_are_bound_and_never_read_as_sql(self):
        text = "SELECT sku, name_zh FROM products WHERE sku = ?;"
        expected = {"columns": ["sku", "name_zh"], "rows": [["A-100", "越野跑鞋"]], "truncated": False}
        self.assertEqual(query(text, ["A-100"]), expected)
        self.assertEqual(query(text, ["' OR 1=1 --"])["rows"], [])

    def test_nothing_but_reading_is_allowed(self):
        with tempfile.TemporaryDirectory() as directory:
            for text in (
                "DELETE FROM orders",
                "WITH x AS (SELECT 1) UPDATE stock SET quantity = 0",
                "DROP TABLE orders",
                "CREATE TEMP TABLE t(a)",
                "PRAGMA hard_heap_limit = 1",
                "BEGIN",
                f"ATTACH '{directory}/a.db' AS a",
                f"VACUUM INTO '{directory}/b.db'",
            ):
                self.assertEqual(query(text)["code"], "read_only", text)
            self.assertEqual(list(Path(directory).iterdir()), [])

    def test_the_row_limit_reports_whether_more_exist(self):
        self.assertFalse(query("SELECT id FROM orders", limit=5)["truncated"])
        answer = query(f"{FOREVER} SELECT i FROM n", limit=2)
        self.assertEqual((answer["rows"], answer["truncated"]), ([[1], [2]], True))

    def test_time_memory_and_bytes_are_bounded(self):
        with mock.patch.object(sql, "SECONDS", 0.05):
            self.assertEqual(query(f"{FOREVER} SELECT count(*) FROM n")["code"], "too_slow")
        self.assertEqual(query("SELECT randomblob(500000000)")["code"], "too_large")
        self.assertEqual(query("SELECT zeroblob(2000000)")["code"], "too_large")
        answer = query(f"{FOREVER} SELECT zeroblob(200000) FROM n")
        self.assertEqual((len(answer["rows"]), answer["truncated"]), (2, True))

    def test_mistakes_are_explained(self):
        for text, params, cause in (
            ("SELECT cost FROM products", [], "no such column: cost"),
            ("SELECT 1; SELECT 2", [], "one statement"),
            ("SELECT ?", [], "bindings"),
            ("SELECT ?", [2**64], "64 bits"),
            ("SELECT '\0'", [], "null character"),
            ("-- nothing", [], "selects nothing"),
        ):
            self.assertIn(cause, query(text, params)["error"])

    def test_every_cell_fits_in_json(self):
        self.assertEqual(query("SELECT x'00ff', 1e999, NULL")["rows"], [["00ff", "inf", None]])


class Inventory(unittest.TestCase):
    def test_stock_narrows_by_store_and_size(self):
        for narrowing, quantity in (
            ({}, 23),
            ({"store": "london"}, 4),
            ({"size": "42"}, 12),
            ({"store": "seattle"}, 0),
        ):
            answer = stock.run({"sku": "A-100", **narrowing})
            self.assertEqual((answer["quantity"], answer["in_stock"]), (quantity, quantity > 0))

    def test_codes_match_however_they_are_typed(self):
        self.assertEqual(stock.run({"sku": " ｂ-200", "size": "m"})["quantity"], 15)

    def test_unknown_codes_list_the_known_ones(self):
        self.assertIn("A-100 (Trail running shoes)", stock.run({"sku": "Z-1"})["error"])
        self.assertEqual(price.run({"sku": "Z-1", "quantity": 1})["code"], "unknown_sku")
        self.assertIn("41, 42", stock.run({"sku": "A-100", "size": "50"})["error"])
        self.assertIn("one size", stock.run({"sku": "C-300", "size": "M"})["error"])

    def test_the_best_discount_for_the_quantity_applies(self):
        for quantity, unit, total in ((9, "12.99", "116.91"), (10, "12.34", "123.40"), (50, "11.04", "552.00")):
            answer = price.run({"sku": "C-300", "quantity": quantity})
            self.assertEqual((answer["unit_price"], answer["total"]), (unit, total))
