//! Decides the commonest conditions without the engine, whose start alone costs more than they do.
//!
//! It answers only where there is nothing to get wrong. Everything else, and so every failure, is left to the engine.

use minijinja::machinery::ast::{BinOpKind, Expr};

use super::{ReadPath, rewrite::path_of};
use crate::{
    json::{JsonKind, JsonText},
    template::TemplateScope,
};

pub enum Shortcut {
    Comparison(BinOpKind, [Operand; 2]),
    /// `and` or `or`. The first side decides if it has the value `decisive`, and the second need not have a shortcut.
    Logic {
        decisive: bool,
        first: Box<Self>,
        second: Option<Box<Self>>,
    },
}

pub enum Operand {
    Path(ReadPath),
    Constant(JsonText),
}

impl Shortcut {
    pub fn of(tree: &Expr) -> Option<Self> {
        let Expr::BinOp(binary) = tree else { return None };
        match binary.op {
            operator @ (BinOpKind::ScAnd | BinOpKind::ScOr) => Some(Self::Logic {
                decisive: matches!(operator, BinOpKind::ScOr),
                first: Self::of(&binary.left)?.into(),
                second: Self::of(&binary.right).map(Box::new),
            }),
            operator => Some(Self::Comparison(operator, [Operand::of(&binary.left)?, Operand::of(&binary.right)?])),
        }
    }

    pub fn holds(&self, scope: &TemplateScope) -> Option<bool> {
        match self {
            Self::Logic { decisive, first, second } => match first.holds(scope)? {
                holds if holds == *decisive => Some(holds),
                _ => second.as_ref()?.holds(scope),
            },
            Self::Comparison(operator, [left, right]) => compare(*operator, &left.value(scope)?, &right.value(scope)?),
        }
    }
}

impl Operand {
    fn of(tree: &Expr) -> Option<Self> {
        match tree {
            Expr::Const(constant) => match constant.value.as_str() {
                Some(text) => Some(JsonText::of(text)),
                None => constant.value.as_i64().filter(|_| constant.value.is_integer()).map(|it| JsonText::of(&it)),
            }
            .map(Self::Constant),
            other => path_of(other).map(|names| Self::Path(ReadPath { names, is_optional: false })),
        }
    }

    fn value(&self, scope: &TemplateScope) -> Option<JsonText> {
        match self {
            Self::Path(path) => path.find_in(scope),
            Self::Constant(constant) => Some(constant.clone()),
        }
    }
}

/// Compares two whole numbers, or asks whether a text is another text or null.
fn compare(operator: BinOpKind, left: &JsonText, right: &JsonText) -> Option<bool> {
    use JsonKind::{Null, Number, String};
    let order = || Some(left.json().parse::<i64>().ok()?.cmp(&right.json().parse().ok()?));
    let is_equal = || match [left.view().kind(), right.view().kind()] {
        [Number, Number] => Some(order()?.is_eq()),
        [String, String | Null] | [Null, String] => Some(left.view().as_text() == right.view().as_text()),
        _ => None,
    };
    Some(match operator {
        BinOpKind::Eq => is_equal()?,
        BinOpKind::Ne => !is_equal()?,
        BinOpKind::Lt => order()?.is_lt(),
        BinOpKind::Lte => order()?.is_le(),
        BinOpKind::Gt => order()?.is_gt(),
        BinOpKind::Gte => order()?.is_ge(),
        _ => return None,
    })
}
