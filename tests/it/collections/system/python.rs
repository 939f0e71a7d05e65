//! Type hints and docstrings become schemas, and JSON becomes the declared types.

use super::*;

const TYPES: &str = r#"
    import enum, uuid
    from dataclasses import dataclass
    from datetime import date, datetime, timedelta
    from decimal import Decimal
    from typing import Annotated, Literal, Optional, TypedDict, Union
    from pydantic import BaseModel, Field

    class Cabin(enum.Enum):
        ECONOMY = "economy"
        FIRST = "first"

    @dataclass
    class Leg:
        day: date
        stay: timedelta = timedelta(days=1)

    class Seat(TypedDict):
        row: int

    class Guest(BaseModel):
        sender: str = Field(alias="from")
        nickname: Optional[str] = None
        age: int = 30

    def book(
        id: uuid.UUID, at: datetime, legs: list[Leg], seat: Seat, guest: Guest, price: Decimal, code: Union[int, str],
        nights: Annotated[int, Field(ge=1, le=30)] = 2, cabin: Cabin = Cabin.ECONOMY,
        meal: Literal["none", "hot"] = "none", note: Optional[str] = None,
    ) -> list[str]:
        """Books a trip."""
        values = [id, at, legs, seat, guest.model_dump(exclude_unset=True), price, code, nights, cabin, meal, note]
        return [repr(value) for value in values]

    def first_leg() -> Leg:
        """Gives a leg."""
        return Leg(date(2026, 3, 1))
"#;

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn three_lines_serve_a_module_whose_functions_get_their_declared_types() {
    // This Python has no packages, so the gateway installs what it needs.
    let site = Site::new();
    for (name, first_line) in [("now", "import os"), ("later", "from __future__ import annotations")] {
        site.file(&format!("{name}/trips.py"), &format!("\n    {first_line}{TYPES}"));
        site.file(&format!("{name}/skill.yaml"), "from: {python: trips.py}\nexpose:\n  \"*\": {}");
    }
    let gateway = site.start();
    let id = "12345678-1234-5678-1234-567812345678";
    let arguments = parse(&format!(
        r#"{{"id": "{id}", "at": "2026-03-01T10:00:00", "legs": [{{"day": "2026-03-01"}}], "seat": {{"row": "7"}},
            "guest": {{"from": "Oslo"}}, "price": 12345678901234567.10, "code": "7"}}"#
    ));
    for name in ["now", "later"] {
        let book = format!("{name}:book");
        has!(gateway.skill(&book), {"description": "Books a trip.", "diagnostics": [], "parameters": {
            "required": ["id", "at", "legs", "seat", "guest", "price", "code"],
            "properties": {"id": {"format": "uuid"}, "nights": {"minimum": 1, "maximum": 30, "default": 2}},
        }});
        let received = json!([
            format!("UUID('{id}')"),
            "datetime.datetime(2026, 3, 1, 10, 0)",
            "[Leg(day=datetime.date(2026, 3, 1), stay=datetime.timedelta(days=1))]",
            "{'row': 7}",
            "{'sender': 'Oslo'}",
            "Decimal('12345678901234567.10')",
            "'7'",
            "2",
            "<Cabin.ECONOMY: 'economy'>",
            "'none'",
            "None",
        ]);
        assert_eq!(gateway.call(&book, arguments.clone()).data(), received);
        for (key, wrong) in [
            ("nights", json!(31)),
            ("cabin", json!("roof")),
            ("at", json!("soon")),
            ("price", json!("cheap")),
            ("seat", json!({"row": 1, "window": true})),
            ("surplus", json!(1)),
        ] {
            let mut arguments = arguments.clone();
            arguments[key] = wrong;
            says!(gateway.call(&book, arguments).fails(422, "invalid_arguments"), key);
        }
        assert_eq!(gateway.run(&format!("{name}:first_leg")).data(), json!({"day": "2026-03-01", "stay": 86400.0}));
    }
    for provider in ["openai", "openai&strict=true", "anthropic", "gemini"] {
        says!(gateway.get(&format!("/tools?provider={provider}")).ok(), "now__book");
    }
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn each_style_of_docstring_describes_the_function_and_its_parameters() {
    let code = r#"
        def google(city: str):
            """Finds a hotel.

            Args:
                city: Where to stay,
                    such as Oslo.

            Note:
                Prices are in cents.
            """
        def numpy(city: str):
            """Finds a hotel.

            Parameters
            ----------
            city : str
                Where to stay, such as Oslo.

            Notes
            -----
            Prices are in cents.

            Examples
            --------
            >>> numpy("Oslo")
            """
        def sphinx(city: str):
            """Finds a hotel.

            :param city: Where to stay, such as Oslo.
            :returns: Nothing.

            Prices are in cents.
            """
        def find_rooms(): pass
    "#;
    let gateway = collection(&site(), READS, code).start();
    for style in ["google", "numpy", "sphinx"] {
        has!(gateway.skill(&format!("shop:{style}")), {
            "description": "Finds a hotel.\n\nPrices are in cents.",
            "parameters": {"properties": {"city": {"description": "Where to stay, such as Oslo."}}},
        });
    }
    has!(gateway.skill("shop:find_rooms"), {"description": "find rooms", "diagnostics": [{"rule": "no-description"}]});
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn signatures_as_people_write_them_are_called_as_they_expect() {
    let code = r#"
        from __future__ import annotations
        import functools, time
        from os.path import join
        from typing import TYPE_CHECKING, Annotated, Callable, Iterator, Literal
        from decimal import Decimal
        from pydantic import Field
        if TYPE_CHECKING:
            from datetime import date
            from not_installed import Frame

        def positional(a: int, b: int = 2, /, *rest: float, copy: bool = False): return [a, b, rest, copy]
        def checked(day: date) -> Frame: return day.year
        def stamped(at: float = time.time()): return at
        def field(n: int = Field(3, gt=0), tags: list[str] = Field(default_factory=list)): return [n, tags]
        def hook(n: int, key: Callable = abs): return key(n)
        def who(context): return context.caller
        def answer(context: str): return context
        @functools.lru_cache
        def cached(n: int) -> int: return n + 1
        def counted(n: int) -> Iterator[int]: yield from range(n)
        async def streamed(n: int):
            for i in range(n): yield i
        def either(name: str | Helper, other: Helper | Exception = None): return name
        def exact(sums: dict[str, list[Decimal]], rate: Literal[0.19], more: dict): return repr([sums, rate, more])
        def shown(n: float | str, five: Annotated[int, Field(default=5)]): return repr([n, five])
        def word(text: Annotated[str, Field(pattern="^(?!admin)")]): return text
        @functools.singledispatch
        def single(n: int): return n
        def _private(): pass
        class Helper: pass
    "#;
    let gateway = collection(&site(), READS, code).start();
    for (name, arguments, data) in [
        ("positional", json!({"a": 1, "rest": [3], "copy": true}), json!([1, 2, [3.0], true])),
        ("checked", json!({"day": "2026-03-01"}), json!(2026)),
        ("field", json!({}), json!([3, []])),
        ("hook", json!({"n": -1}), json!(1)),
        ("who", json!({}), json!("local")),
        ("answer", json!({"context": "text"}), json!("text")),
        ("either", json!({"name": "text"}), json!("text")),
        (
            "exact",
            parse(r#"{"sums": {"a": [1.10]}, "rate": 0.19, "more": {"b": 1.5}}"#),
            json!("[{'a': [Decimal('1.10')]}, 0.19, {'b': 1.5}]"),
        ),
        ("shown", json!({"n": 3}), json!("[3, 5]")),
        ("word", json!({"text": "user"}), json!("user")),
        ("single", json!({"n": 3}), json!(3)),
        ("cached", json!({"n": 1}), json!(2)),
        ("counted", json!({"n": 2}), json!([0, 1])),
        ("streamed", json!({"n": 2}), json!([0, 1])),
    ] {
        assert_eq!(gateway.call(&format!("shop:{name}"), arguments).data(), data, "{name}");
    }
    assert_eq!(gateway.skill("shop:stamped")["parameters"]["properties"]["at"], json!({"type": "number"}));
    says!(gateway.skill("shop:hook")["diagnostics"], "hidden-parameter", "`key`");
    assert_eq!(statuses(&gateway).len(), 15, "{:?}", statuses(&gateway));
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn the_return_type_is_the_output_and_a_declared_field_is_never_an_envelope() {
    let code = r#"
        from decimal import Decimal
        from typing import Annotated, Any, TypedDict
        from pydantic import AnyUrl, BaseModel, Field, PlainSerializer

        class Job(TypedDict):
            success: bool
            data: int
        class Mail(BaseModel):
            sender: str = Field(alias="from")

        class User(BaseModel):
            name: str
        class StoredUser(User):
            password: str

        def user() -> User: return StoredUser(name="a", password="b")
        def declined() -> User: return {"success": False, "error": "Declined."}
        def job(success: bool) -> Job: return {"success": success, "data": 1}
        def mail() -> Mail: return Mail(**{"from": "a"})
        def link() -> AnyUrl: return AnyUrl("https://a.example/")
        def money() -> Annotated[Decimal, PlainSerializer(float, return_type=float)]: return Decimal("1.5")
        def total() -> Decimal: return sum([])
        def liar() -> int: return "one"
        def refused() -> dict[str, Any]: return {"success": False, "error": "No such order."}
        def pay() -> dict: return {"success": False, "error": "No answer.", "may_have_run": True}
    "#;
    let gateway = collection(&site(), r#"expose: {"*": {readonly: true}, pay: {readonly: false}}"#, code).start();
    for success in [true, false] {
        assert_eq!(
            gateway.call("shop:job", json!({"success": success})).data(),
            json!({"success": success, "data": 1})
        );
    }
    assert_eq!(gateway.run("shop:user").data(), json!({"name": "a"}));
    says!(gateway.run("shop:declined").fails(200, "skill_error"), "Declined.");
    assert_eq!(gateway.run("shop:mail").data(), json!({"from": "a"}));
    assert_eq!(gateway.run("shop:link").data(), json!("https://a.example/"));
    assert_eq!(gateway.run("shop:money").data(), json!(1.5));
    assert_eq!(gateway.run("shop:total").data(), json!(0));
    assert_eq!(gateway.run("shop:liar").code(), "invalid_output");
    says!(gateway.run("shop:refused").fails(200, "skill_error"), "No such order.");
    has!(gateway.key("k").run("shop:pay")["error"], {"details": {"may_have_run": true}});
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn what_only_the_types_refuse_is_invalid_arguments_and_frees_the_key() {
    let code = r#"
        from pydantic import BaseModel, SecretStr, field_validator
        class Order(BaseModel):
            count: int
            @field_validator("count")
            @classmethod
            def is_even(cls, count):
                if count % 2: raise ValueError("it must be even")
                return count
        def place(order: Order, pin: SecretStr): return len(pin.get_secret_value())
    "#;
    let gateway = collection(&site(), "expose: {place: {readonly: false}}", code).start();
    let place = |count: u32| gateway.key("k").call("shop:place", json!({"order": {"count": count}, "pin": "73914"}));
    let refused = place(1);
    says!(refused.fails(422, "invalid_arguments"), "`order.count`", "it must be even");
    has!(refused["error"], {"details": {"violations": [{"path": "/order/count"}]}});
    let placed = place(2);
    assert_eq!(placed.data(), json!(5));
    has!(gateway.record(&placed), {"arguments": {"pin": "***"}});
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_module_in_a_package_is_imported_once_and_an_installed_one_needs_no_file() {
    let site = site();
    site.file("app/src/shop/__init__.py", "")
        .file("app/src/shop/db.py", "def peek():\n    from shop import orders\n    return orders.SEEN");
    site.file(
        "app/src/shop/orders.py",
        "from .db import peek\nSEEN = []\ndef add(n: int):\n    SEEN.append(n)\n    return peek()",
    );
    site.file("app/src/shop/types.py", "").file("app/src/shop/logging.py", "").file("app/random.py", "");
    site.file("app/skill.yaml", "from: {python: src/shop/orders.py}\nexpose: \"*\"");
    site.file("text.yaml", "from: {python: textwrap}\nreadonly: true\nexpose: [shorten, dedent]");
    let gateway = site.start();
    assert_eq!(statuses(&gateway), ["app:add ready", "text:dedent ready", "text:shorten ready"]);
    assert_eq!(gateway.call("app:add", json!({"n": 4})).data(), json!([4]));
    assert_eq!(gateway.call("text:shorten", json!({"text": "one two three", "width": 9})).data(), json!("one [...]"));
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn new_wraps_an_existing_file_and_the_sample_passes_its_check() {
    let site = site();
    site.write("work/my prices.py", "def double(n: int) -> int:\n    \"Doubles.\"\n    return 2 * n\n");
    says!(site.cli(&["new", "prices", "--from", "work/my prices.py"]).unwrap(), "skill.yaml");
    says!(site.cli(&["new", "prices", "--from", "skills/prices/my prices.py"]).unwrap_err(), "is a skill already");
    assert_eq!(site.start().call("prices:double", json!({"n": 2})).data(), json!(4));

    let sample = format!("{ROOT}/examples/collections");
    site.cli(&["check", "--strict", &format!("{sample}/hotel")]).unwrap();
    let gateway = site.set(json!({"skills": [sample]})).start();
    let stay = json!({"room": "double", "arrival": "2027-03-01", "nights": 2});
    has!(gateway.call("hotel:quote", stay.clone()).data(), {"total": "260.00", "departure": "2027-03-03"});
    let booking = gateway.key("k").call("hotel:book", json!({"guest": "Ada", "stay": stay})).data();
    has!(gateway.call("hotel:find_bookings", json!({"guest": "Ada"})).data(), [(booking)]);
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn strict_mode_never_makes_a_model_send_a_null_that_would_erase_a_field() {
    let code = r#"
        from typing import Optional
        from pydantic import BaseModel
        class Changes(BaseModel):
            name: Optional[str] = None
        def find(name: Optional[str] = None): pass
        def page(limit: Optional[int] = 10): pass
        def update(changes: Changes): pass
    "#;
    let tools = collection(&site(), READS, code).start().get("/tools?provider=openai&strict=true").ok();
    let is_strict = |tool: &Value| tool["function"]["strict"] == true;
    assert_eq!(items(&tools["tools"])[..3].iter().map(is_strict).collect::<Vec<_>>(), [true, false, false], "{tools}");
}
