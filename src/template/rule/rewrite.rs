//! Writes a rule's syntax tree out again with the operators of `numbers` and `checks`, and notes what it reads on the
//! way.
//!
//! The engine has no way to replace an operator, but its tests and filters can be replaced.

use minijinja::machinery::ast::{BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};

use super::{PARAMS, RULE_ENGINE, ReadPath, checks, numbers};
use crate::{
    json::JsonText,
    text::{clip, is_in},
};

/// A chain such as `a < b < c` is written with `b` twice, so chains inside each other could grow without bound.
const MAX_BYTES: usize = 256 * 1024;

const TESTS_THAT_TAKE_NULL: &str =
    "none true false boolean number integer int float string sequence mapping iterable eq equalto ne in sameas";

type Written = Result<String, String>;

/// Returns the source for the engine, and each path that the expression reads.
pub fn rewrite(tree: &Expr) -> Result<(String, Vec<ReadPath>), String> {
    let mut writer = Writer::default();
    // The first pass finds what is optional, which the second needs to know.
    writer.write(tree)?;
    let source = writer.write(tree)?;
    let read = |names: &Vec<String>| ReadPath { names: names.clone(), is_optional: writer.is_optional(names) };
    Ok((source, writer.paths.iter().map(read).collect()))
}

#[derive(Default)]
struct Writer {
    paths: Vec<Vec<String>>,
    /// The paths whose absence the expression provides for.
    optional: Vec<Vec<String>>,
    /// Whether it is writing such a value.
    is_lenient: bool,
}

impl Writer {
    fn is_optional(&self, names: &[String]) -> bool {
        self.optional.iter().any(|optional| names.starts_with(optional))
    }

    /// Writes a value whose absence the expression provides for, if `is_provided_for`.
    fn write_optional(&mut self, tree: &Expr, is_provided_for: bool) -> Written {
        self.optional.extend(path_of(tree).filter(|_| is_provided_for));
        let outer = std::mem::replace(&mut self.is_lenient, is_provided_for);
        let written = self.write(tree);
        self.is_lenient = outer;
        written
    }

    /// What it returns can stand as the operand of anything.
    fn write(&mut self, tree: &Expr) -> Written {
        if let Some(names) = path_of(tree) {
            let keys = names[1..].iter().map(|name| format!("[{}]", JsonText::of(name).json()));
            let mut written = names[..1].iter().cloned().chain(keys).collect();
            // As in a pipeline's `when`, an argument by itself asks whether it was given. A setting or a claim that is
            // missing is more likely a mistake.
            if names[0] != PARAMS && !self.optional.contains(&names) {
                written = format!("({written}|{})", checks::DEFINED);
            }
            if !self.paths.contains(&names) {
                self.paths.push(names);
            }
            return Ok(written);
        }
        let written = match tree {
            Expr::Var(_) => unreachable!("a variable is a path"),
            Expr::Const(constant) if constant.value.is_none() => "none".into(),
            Expr::Const(constant) => match constant.value.as_str() {
                Some(text) => JsonText::of(text).json().into(),
                None => constant.value.to_string(),
            },
            Expr::GetAttr(get) => format!("{}.{}", self.write(&get.expr)?, get.name),
            Expr::GetItem(get) => {
                let check = if self.is_lenient { String::new() } else { format!("|{}", checks::DEFINED) };
                format!("({}[{}]{check})", self.write(&get.expr)?, self.write(&get.subscript_expr)?)
            }
            Expr::Slice(slice) => {
                let mut bounds = Vec::new();
                for bound in [&slice.start, &slice.stop, &slice.step] {
                    bounds.push(bound.as_ref().map(|bound| self.write(bound)).transpose()?.unwrap_or_default());
                }
                format!("{}[{}]", self.write(&slice.expr)?, bounds.join(":"))
            }
            Expr::UnaryOp(unary) => match unary.op {
                UnaryOpKind::Not => format!("(not {})", self.write(&unary.expr)?),
                UnaryOpKind::Neg => format!("(0|{}({}))", numbers::SUBTRACT, self.write(&unary.expr)?),
            },
            Expr::BinOp(binary) => {
                if let (BinOpKind::In, Some(key), Some(path)) =
                    (binary.op, text_of(&binary.left), path_of(&binary.right))
                {
                    self.optional.push([path, vec![key]].concat());
                }
                // `settings.limit or 200` is a default, and `settings.frozen or false` may be one too.
                let has_default = matches!(binary.op, BinOpKind::ScOr) && binary.right.as_const().is_some();
                let mut left = self.write_optional(&binary.left, has_default)?;
                // The parser limits how deep parentheses go, which a long row of `and` or `or` must not count against.
                if let Expr::BinOp(inner) = &binary.left
                    && let (BinOpKind::ScAnd, BinOpKind::ScAnd) | (BinOpKind::ScOr, BinOpKind::ScOr) =
                        (inner.op, binary.op)
                {
                    left = left[1..left.len() - 1].into();
                }
                operation(binary.op, &left, &self.write(&binary.right)?)
            }
            Expr::Compare(chain) => {
                let (mut left, mut links) = (self.write(&chain.expr)?, Vec::new());
                for link in &chain.ops {
                    let right = self.write(&link.expr)?;
                    links.push(comparison(link.op, &left, &right));
                    left = right;
                }
                format!("({})", links.join(" and "))
            }
            Expr::IfExpr(choice) => {
                let otherwise = choice.false_expr.as_ref().map(|it| self.write(it)).transpose()?;
                let otherwise = otherwise.map(|it| format!(" else {it}")).unwrap_or_default();
                format!("({} if {}{otherwise})", self.write(&choice.true_expr)?, self.write(&choice.test_expr)?)
            }
            Expr::Filter(filter) => {
                require_known("filter", filter.name)?;
                let value = filter.expr.as_ref().expect("only a filter block has no value");
                let has_default = match filter.name {
                    "int" | "float" => !filter.args.is_empty(),
                    name => matches!(name, "default" | "d"),
                };
                // Other filters would take null for an empty list, or for the word.
                let check =
                    if has_default || filter.name == "bool" { String::new() } else { format!("|{}", checks::PRESENT) };
                let value = self.write_optional(value, has_default)?;
                format!("({value}{check}|{}({}))", filter.name, self.arguments(&filter.args)?)
            }
            Expr::Test(test) => {
                require_known("test", test.name)?;
                let asks_if_there = matches!(test.name, "defined" | "undefined");
                let check = match test.name {
                    _ if asks_if_there => String::new(),
                    name if is_in(TESTS_THAT_TAKE_NULL, name) => format!("|{}", checks::DEFINED),
                    _ => format!("|{}", checks::PRESENT),
                };
                let value = self.write_optional(&test.expr, asks_if_there)?;
                format!("({value}{check} is {}({}))", test.name, self.arguments(&test.args)?)
            }
            Expr::Call(call) => match &call.expr {
                Expr::Var(function) if RULE_ENGINE.globals().any(|(name, _)| name == function.id) => {
                    format!("{}({})", function.id, self.arguments(&call.args)?)
                }
                _ => {
                    let instead = "as in `params.ids | length` or `params.sku is startingwith('A')`";
                    return Err(format!("it calls a function that Jinja lacks; use a filter or a test, {instead}"));
                }
            },
            Expr::List(list) => format!("[{}]", self.list(&list.items)?.join(", ")),
            Expr::Tuple(tuple) => format!("[{}]", self.list(&tuple.items)?.join(", ")),
            Expr::Map(map) => {
                let entries = self.list(&map.keys)?.into_iter().zip(self.list(&map.values)?);
                format!(
                    "({{{}}})",
                    entries.map(|(key, value)| format!("{key}: {value}")).collect::<Vec<_>>().join(", ")
                )
            }
        };
        if written.len() > MAX_BYTES { Err("it is too long".into()) } else { Ok(written) }
    }

    fn list(&mut self, items: &[Expr]) -> Result<Vec<String>, String> {
        items.iter().map(|item| self.write(item)).collect()
    }

    fn arguments(&mut self, arguments: &[CallArg]) -> Written {
        let written = arguments.iter().map(|argument| match argument {
            CallArg::Pos(value) => self.write(value),
            CallArg::Kwarg(name, value) => Ok(format!("{name}={}", self.write(value)?)),
            CallArg::PosSplat(value) => Ok(format!("*{}", self.write(value)?)),
            CallArg::KwargSplat(value) => Ok(format!("**{}", self.write(value)?)),
        });
        Ok(written.collect::<Result<Vec<_>, _>>()?.join(", "))
    }
}

fn operation(operator: BinOpKind, left: &str, right: &str) -> String {
    let plain = |symbol| format!("({left} {symbol} {right})");
    let exact = |filter| format!("({left}|{filter}({right}))");
    let of_numbers = |symbol| format!("(({left}|{0}) {symbol} ({right}|{0}))", numbers::AS_NUMBER);
    match operator {
        BinOpKind::Eq => comparison(CompareOpKind::Eq, left, right),
        BinOpKind::Ne => comparison(CompareOpKind::Ne, left, right),
        BinOpKind::Lt => comparison(CompareOpKind::Lt, left, right),
        BinOpKind::Lte => comparison(CompareOpKind::Lte, left, right),
        BinOpKind::Gt => comparison(CompareOpKind::Gt, left, right),
        BinOpKind::Gte => comparison(CompareOpKind::Gte, left, right),
        BinOpKind::In => comparison(CompareOpKind::In, left, right),
        BinOpKind::ScAnd => plain("and"),
        BinOpKind::ScOr => plain("or"),
        BinOpKind::Concat => plain("~"),
        BinOpKind::Add => exact(numbers::ADD),
        BinOpKind::Sub => exact(numbers::SUBTRACT),
        BinOpKind::Mul => exact(numbers::MULTIPLY),
        BinOpKind::Div => of_numbers("/"),
        BinOpKind::FloorDiv => of_numbers("//"),
        BinOpKind::Rem => of_numbers("%"),
        BinOpKind::Pow => of_numbers("**"),
    }
}

fn comparison(operator: CompareOpKind, left: &str, right: &str) -> String {
    let plain = |symbol| format!("({left} {symbol} {right})");
    let tested = |test| format!("({left} is {test}({right}))");
    // An expression that says `none` itself means to find a null.
    let names_null = [left, right].contains(&"none")
        || (right.starts_with('[') && right.split(['[', ',', ' ', ']']).any(|it| it == "none"));
    match operator {
        CompareOpKind::Eq if names_null => plain("=="),
        CompareOpKind::Ne if names_null => plain("!="),
        CompareOpKind::In if names_null => plain("in"),
        CompareOpKind::NotIn if names_null => plain("not in"),
        CompareOpKind::Eq => tested("eq"),
        CompareOpKind::Ne => tested("ne"),
        CompareOpKind::In => tested("in"),
        CompareOpKind::NotIn => tested("not in"),
        CompareOpKind::Lt => tested("lt"),
        CompareOpKind::Lte => tested("le"),
        CompareOpKind::Gt => tested("gt"),
        CompareOpKind::Gte => tested("ge"),
    }
}

/// The names in `params.order["unit price"]`, if the tree is nothing but such a path.
pub fn path_of(tree: &Expr) -> Option<Vec<String>> {
    let (above, name) = match tree {
        Expr::Var(variable) => return Some(vec![variable.id.into()]),
        Expr::GetAttr(get) => (&get.expr, get.name.into()),
        Expr::GetItem(get) => (&get.expr, text_of(&get.subscript_expr)?),
        _ => return None,
    };
    Some([path_of(above)?, vec![name]].concat())
}

fn text_of(tree: &Expr) -> Option<String> {
    if let Expr::Const(constant) = tree { constant.value.as_str().map(String::from) } else { None }
}

/// The engine looks a filter or a test up only when it gets to it, which would be during a call.
fn require_known(kind: &str, name: &str) -> Result<(), String> {
    let question = format!("{} is {kind}", JsonText::of(name).json());
    let answer = RULE_ENGINE.compile_expression_owned(question).and_then(|question| question.eval(()));
    if answer.is_ok_and(|it| it.is_true()) { Ok(()) } else { Err(format!("there is no {kind} `{}`", clip(name, 60))) }
}
