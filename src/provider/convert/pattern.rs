//! Decides which patterns a provider may be sent as patterns.
//!
//! A provider that cannot compile one pattern refuses the whole request, and none says exactly what it compiles. So
//! these rules list what is known to be safe, and any other pattern goes in the description.

use regex_syntax::ast::{
    AssertionKind, Ast, ClassSet, ClassSetItem, GroupKind, HexLiteralKind, Literal, LiteralKind, RepetitionKind,
    RepetitionRange, SpecialLiteralKind, parse::Parser,
};

use super::SchemaTarget;

/// RE2 refuses a count above this, also where it is the product of counts inside each other. llama.cpp refuses a
/// grammar that repeats anything about twice as often.
pub const MAX_REPEATS: u32 = 1000;
/// Anthropic's strict mode refuses "large" ranges without giving a number. Several hundred are reported to pass.
const MAX_ANTHROPIC_REPEATS: u32 = 100;

/// Whether the target's engine compiles this pattern in a loose form.
pub fn is_accepted(pattern: &str, target: SchemaTarget) -> bool {
    parse(pattern).is_some_and(|ast| is_common(&ast, MAX_REPEATS))
        && (target != SchemaTarget::OpenaiChat || suits_llama_cpp(pattern))
}

/// Whether Anthropic's strict mode compiles a pattern that `is_accepted` has passed.
pub fn suits_anthropic_strict(pattern: &str) -> bool {
    parse(pattern).is_some_and(|ast| has_only_simple_counts(&ast))
}

/// This parser itself refuses look-arounds, backreferences and what only JavaScript reads, such as `[^]` and `\0`.
fn parse(pattern: &str) -> Option<Ast> {
    Parser::new().parse(pattern).ok()
}

/// Whether the engines of Python, Go and Rust all read this syntax, and it repeats nothing more than `max_repeats`
/// times.
fn is_common(ast: &Ast, max_repeats: u32) -> bool {
    match ast {
        Ast::Empty(_) | Ast::Dot(_) | Ast::ClassPerl(_) => true,
        Ast::Flags(_) | Ast::ClassUnicode(_) => false,
        Ast::Literal(literal) => is_common_literal(literal),
        Ast::Assertion(assertion) => matches!(assertion.kind, AssertionKind::StartLine | AssertionKind::EndLine),
        Ast::ClassBracketed(class) => matches!(&class.kind, ClassSet::Item(item) if is_common_in_class(item)),
        Ast::Repetition(repetition) => {
            let count = largest_count(&repetition.op.kind).unwrap_or(1).max(1);
            !matches!(*repetition.ast, Ast::Repetition(_) | Ast::Assertion(_))
                && count <= max_repeats
                && is_common(&repetition.ast, max_repeats / count)
        }
        Ast::Group(group) => {
            !matches!(group.kind, GroupKind::CaptureName { .. })
                && group.flags().is_none_or(|flags| flags.items.is_empty())
                && is_common(&group.ast, max_repeats)
        }
        Ast::Alternation(alternation) => alternation.asts.iter().all(|part| is_common(part, max_repeats)),
        Ast::Concat(concat) => concat.asts.iter().all(|part| is_common(part, max_repeats)),
    }
}

fn is_common_literal(literal: &Literal) -> bool {
    match &literal.kind {
        // Engines disagree on where a class ends if it has a bare bracket.
        LiteralKind::Verbatim => !matches!(literal.c, '[' | ']'),
        LiteralKind::Meta | LiteralKind::Superfluous | LiteralKind::HexFixed(HexLiteralKind::X) => true,
        LiteralKind::Special(special) => *special != SpecialLiteralKind::Bell,
        LiteralKind::Octal | LiteralKind::HexFixed(_) | LiteralKind::HexBrace(_) => false,
    }
}

fn is_common_in_class(item: &ClassSetItem) -> bool {
    match item {
        ClassSetItem::Perl(_) => true,
        ClassSetItem::Literal(literal) => is_common_literal(literal),
        ClassSetItem::Range(range) => is_common_literal(&range.start) && is_common_literal(&range.end),
        ClassSetItem::Union(union) => union.items.iter().all(is_common_in_class),
        ClassSetItem::Empty(_) | ClassSetItem::Ascii(_) | ClassSetItem::Unicode(_) | ClassSetItem::Bracketed(_) => {
            false
        }
    }
}

/// The largest number in a quantifier such as `{2,5}`. The quantifiers `?`, `*` and `+` have none.
fn largest_count(quantifier: &RepetitionKind) -> Option<u32> {
    use RepetitionRange::{AtLeast, Bounded, Exactly};
    let RepetitionKind::Range(Exactly(count) | AtLeast(count) | Bounded(_, count)) = quantifier else { return None };
    Some(*count)
}

/// llama.cpp turns each pattern into a grammar. It needs an anchor at each end and nowhere else, and it lacks escapes
/// such as `\d`.
fn suits_llama_cpp(pattern: &str) -> bool {
    let inner = pattern.strip_prefix('^').and_then(|rest| rest.strip_suffix('$'));
    inner.is_some_and(|inner| !inner.replace("[^", "[").contains(['\\', '^', '$']) && !inner.contains("(?"))
}

/// Whether every count is small and repeats one character of a narrow class. Anthropic refuses even `.{5}`.
fn has_only_simple_counts(ast: &Ast) -> bool {
    match ast {
        Ast::Repetition(repetition) => match largest_count(&repetition.op.kind) {
            Some(count) => count <= MAX_ANTHROPIC_REPEATS && is_narrow_class(&repetition.ast),
            None => has_only_simple_counts(&repetition.ast),
        },
        Ast::Group(group) => has_only_simple_counts(&group.ast),
        Ast::Alternation(alternation) => alternation.asts.iter().all(has_only_simple_counts),
        Ast::Concat(concat) => concat.asts.iter().all(has_only_simple_counts),
        _ => true,
    }
}

/// Whether this is a character or a class that lists its ASCII members, rather than what it leaves out.
fn is_narrow_class(ast: &Ast) -> bool {
    fn is_narrow(item: &ClassSetItem) -> bool {
        match item {
            ClassSetItem::Literal(literal) => literal.c.is_ascii(),
            ClassSetItem::Range(range) => range.end.c.is_ascii(),
            ClassSetItem::Perl(class) => !class.negated,
            ClassSetItem::Union(union) => union.items.iter().all(is_narrow),
            _ => false,
        }
    }
    match ast {
        Ast::Literal(literal) => literal.c.is_ascii(),
        Ast::ClassPerl(class) => !class.negated,
        Ast::ClassBracketed(class) => !class.negated && matches!(&class.kind, ClassSet::Item(item) if is_narrow(item)),
        _ => false,
    }
}
