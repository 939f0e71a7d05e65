//! Compiles a parsed pattern into instructions for the backtracking matcher.

use std::ops::Range;

use fancy_regex::{Assertion, Expr, LookAround};
use regex_automata::util::look::Look;
use regex_syntax::{
    ParserBuilder,
    hir::{Class, HirKind},
};

/// An index into `Program::instructions`.
pub type Address = usize;
/// An index into the matcher's registers, which hold positions and counts.
pub type Register = usize;

/// Each group has three registers: where its last match starts, where that ends, and where the group was last entered.
pub const REGISTERS_PER_GROUP: usize = 3;

#[derive(Debug)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    pub registers: usize,
}

#[derive(Debug)]
pub enum Instruction {
    /// Ends the pattern, or the inside of a look-around or an atomic group.
    Succeed,
    Character(CharacterSet),
    /// Reads as many characters as it can, and gives them back one at a time. It needs only one entry on the stack.
    Run {
        set: CharacterSet,
        min: usize,
        max: usize,
    },
    Assert(Look),
    /// Goes on at `first`, and at `second` if that fails.
    Fork {
        first: Address,
        second: Address,
    },
    Jump(Address),
    /// Matches the instructions that follow without moving, and goes on at `next`.
    LookAround {
        is_behind: bool,
        is_negated: bool,
        next: Address,
    },
    /// Matches the instructions that follow in only the first way that they can, and goes on at `next`.
    Atomic {
        next: Address,
    },
    EnterGroup(Register),
    LeaveGroup(Register),
    Backreference {
        group: Register,
        ignores_case: bool,
    },
    /// Goes on at `otherwise` unless the group has matched.
    IfMatched {
        group: Register,
        otherwise: Address,
    },
    /// Starts a loop. Its count is in this register, and the position at which its last round began is in the next.
    EnterLoop(Register),
    /// Chooses between another round, which follows, and `exit`.
    Loop {
        count: Register,
        min: usize,
        max: usize,
        is_greedy: bool,
        exit: Address,
    },
    BeginRound(Register),
    /// Forgets what the groups with these registers have matched.
    ClearGroups(Range<Register>),
    /// Fails if the round has read nothing, unless the loop needs it to reach `min` rounds.
    EndRound {
        count: Register,
        min: usize,
    },
}

/// What a loop does to the groups inside it, which only a backreference can tell.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounds {
    /// Each round starts with those groups unmatched, and a round that reads nothing does not count.
    AsInJavaScript,
    /// A group keeps its match from an earlier round.
    AsInFancyRegex,
}

/// Sorted ranges of characters, with a quick test for ASCII.
#[derive(Debug)]
pub struct CharacterSet {
    ascii: u128,
    ranges: Vec<(char, char)>,
}

impl CharacterSet {
    /// Returns `None` unless `expr` matches exactly one character.
    fn of(expr: &Expr) -> Option<Self> {
        let mut written = String::new();
        match expr {
            Expr::Any { .. } | Expr::Delegate { .. } | Expr::Literal { .. } => expr.to_str(&mut written, 0),
            _ => return None,
        }
        let ranges: Vec<_> = match ParserBuilder::new().build().parse(&written).ok()?.kind() {
            HirKind::Class(Class::Unicode(class)) => class.iter().map(|range| (range.start(), range.end())).collect(),
            HirKind::Class(class) if class.is_empty() => Vec::new(),
            HirKind::Literal(literal) => vec![str::from_utf8(&literal.0).ok()?.parse().map(|it| (it, it)).ok()?],
            _ => return None,
        };
        let ascii = ranges.iter().flat_map(|&(first, last)| u32::from(first)..=u32::from(last).min(127));
        Some(Self { ascii: ascii.fold(0, |bits, code| bits | 1 << code), ranges })
    }

    pub fn contains(&self, character: char) -> bool {
        if character.is_ascii() {
            return self.ascii >> u32::from(character) & 1 == 1;
        }
        let at = self.ranges.partition_point(|&(_, last)| last < character);
        self.ranges.get(at).is_some_and(|&(first, _)| first <= character)
    }
}

impl Program {
    /// Returns `None` if the pattern uses something that the matcher does not have.
    pub fn compile(expr: &Expr, rounds: Rounds) -> Option<Self> {
        let groups = count_groups(expr);
        let reads_group = |expr: &Expr| matches!(expr, Expr::Backref { .. } | Expr::BackrefExistsCondition { .. });
        let mut compiler = Compiler {
            program: Self { instructions: Vec::new(), registers: groups * REGISTERS_PER_GROUP },
            groups,
            keeps_groups: expr.has_descendant_or_self(reads_group),
            rounds,
            is_backward: false,
        };
        compiler.expression(expr, 0)?;
        compiler.push(Instruction::Succeed);
        Some(compiler.program)
    }
}

struct Compiler {
    program: Program,
    groups: usize,
    /// Whether anything refers to a group. If nothing does, groups are not recorded.
    keeps_groups: bool,
    rounds: Rounds,
    /// Whether this is the inside of a look-behind, which is matched from right to left.
    is_backward: bool,
}

impl Compiler {
    fn here(&self) -> Address {
        self.program.instructions.len()
    }

    fn push(&mut self, instruction: Instruction) {
        self.program.instructions.push(instruction);
    }

    /// Leaves room for an instruction that needs an address which is not known yet.
    fn reserve(&mut self) -> Address {
        self.push(Instruction::Succeed);
        self.here() - 1
    }

    fn fill(&mut self, at: Address, instruction: Instruction) {
        self.program.instructions[at] = instruction;
    }

    /// The first register of a group, whose number starts at 1.
    fn group(&self, number: usize) -> Option<Register> {
        (1..=self.groups).contains(&number).then(|| (number - 1) * REGISTERS_PER_GROUP)
    }

    /// Compiles `expr`, before which the pattern has opened `groups_before` groups.
    fn expression(&mut self, expr: &Expr, groups_before: usize) -> Option<()> {
        match expr {
            Expr::Empty => {}
            Expr::Any { .. } | Expr::Delegate { .. } | Expr::Literal { .. } => {
                self.push(Instruction::Character(CharacterSet::of(expr)?));
            }
            Expr::Assertion(assertion) => self.push(Instruction::Assert(look(*assertion)?)),
            Expr::Concat(parts) => {
                let mut parts = with_groups_before(parts, groups_before);
                if self.is_backward {
                    parts.reverse();
                }
                parts.into_iter().try_for_each(|(part, before)| self.expression(part, before))?;
            }
            Expr::Alt(options) => self.alternatives(options, groups_before)?,
            Expr::Group(inner) if self.keeps_groups => {
                let group = self.group(groups_before + 1)?;
                self.push(Instruction::EnterGroup(group));
                self.expression(inner, groups_before + 1)?;
                self.push(Instruction::LeaveGroup(group));
            }
            Expr::Group(inner) => self.expression(inner, groups_before + 1)?,
            Expr::Repeat { child, lo, hi, greedy } => self.repeat(child, *lo, *hi, *greedy, groups_before)?,
            Expr::LookAround(inner, kind) => {
                let is_behind = matches!(kind, LookAround::LookBehind | LookAround::LookBehindNeg);
                let is_negated = matches!(kind, LookAround::LookAheadNeg | LookAround::LookBehindNeg);
                let (start, was_backward) = (self.reserve(), std::mem::replace(&mut self.is_backward, is_behind));
                self.expression(inner, groups_before)?;
                self.push(Instruction::Succeed);
                self.is_backward = was_backward;
                self.fill(start, Instruction::LookAround { is_behind, is_negated, next: self.here() });
            }
            Expr::AtomicGroup(inner) => {
                let start = self.reserve();
                self.expression(inner, groups_before)?;
                self.push(Instruction::Succeed);
                self.fill(start, Instruction::Atomic { next: self.here() });
            }
            Expr::Backref { group, casei } => {
                self.push(Instruction::Backreference { group: self.group(*group)?, ignores_case: *casei });
            }
            // An ECMAScript backreference is parsed as this, because it matches the empty text if its group has not.
            Expr::Conditional { condition, true_branch, false_branch } => {
                let Expr::BackrefExistsCondition { group, relative_recursion_level: None } = **condition else {
                    return None;
                };
                let test = self.reserve();
                self.expression(true_branch, groups_before)?;
                let jump = self.reserve();
                self.fill(test, Instruction::IfMatched { group: self.group(group)?, otherwise: self.here() });
                self.expression(false_branch, groups_before + count_groups(true_branch))?;
                self.fill(jump, Instruction::Jump(self.here()));
            }
            _ => return None,
        }
        Some(())
    }

    fn alternatives(&mut self, options: &[Expr], groups_before: usize) -> Option<()> {
        let (mut options, mut jumps) = (with_groups_before(options, groups_before), Vec::new());
        let (last, before_last) = options.pop()?;
        for (option, before) in options {
            let fork = self.reserve();
            self.expression(option, before)?;
            jumps.push(self.reserve());
            self.fill(fork, Instruction::Fork { first: fork + 1, second: self.here() });
        }
        self.expression(last, before_last)?;
        jumps.into_iter().for_each(|jump| self.fill(jump, Instruction::Jump(self.here())));
        Some(())
    }

    fn repeat(&mut self, body: &Expr, min: usize, max: usize, is_greedy: bool, groups_before: usize) -> Option<()> {
        let fork = |round, exit| match is_greedy {
            true => Instruction::Fork { first: round, second: exit },
            false => Instruction::Fork { first: exit, second: round },
        };
        let groups = if self.keeps_groups && self.rounds == Rounds::AsInJavaScript { count_groups(body) } else { 0 };
        if let Some(set) = CharacterSet::of(body).filter(|_| is_greedy && !self.is_backward) {
            self.push(Instruction::Run { set, min, max });
        } else if groups == 0 && (min, max) == (0, 1) {
            let start = self.reserve();
            self.expression(body, groups_before)?;
            self.fill(start, fork(start + 1, self.here()));
        } else if groups == 0 && min <= 1 && max == usize::MAX && surely_advances(body) {
            // This loop needs no registers, so each round takes one entry on the stack instead of three.
            let start = self.reserve();
            self.expression(body, groups_before)?;
            self.push(fork(start + 1, self.here() + 1));
            self.fill(start, if min == 0 { fork(start + 1, self.here()) } else { Instruction::Jump(start + 1) });
        } else {
            let count = self.program.registers;
            self.program.registers += 2;
            self.push(Instruction::EnterLoop(count));
            let start = self.reserve();
            self.push(Instruction::BeginRound(count));
            if groups > 0 {
                let first = groups_before * REGISTERS_PER_GROUP;
                self.push(Instruction::ClearGroups(first..first + groups * REGISTERS_PER_GROUP));
            }
            self.expression(body, groups_before)?;
            if groups > 0 {
                self.push(Instruction::EndRound { count, min });
            }
            self.push(Instruction::Jump(start));
            self.fill(start, Instruction::Loop { count, min, max, is_greedy, exit: self.here() });
        }
        Some(())
    }
}

fn count_groups(expr: &Expr) -> usize {
    usize::from(matches!(expr, Expr::Group(_))) + expr.children_iter().map(count_groups).sum::<usize>()
}

/// Pairs each part with the number of groups that open before it.
fn with_groups_before(parts: &[Expr], mut groups: usize) -> Vec<(&Expr, usize)> {
    let pair = |part| {
        let before = groups;
        groups += count_groups(part);
        (part, before)
    };
    parts.iter().map(pair).collect()
}

/// Whether every match of `expr` reads at least one character.
fn surely_advances(expr: &Expr) -> bool {
    match expr {
        Expr::Any { .. } | Expr::Delegate { .. } | Expr::Literal { .. } => true,
        Expr::Concat(_) | Expr::Group(_) | Expr::Repeat { lo: 1.., .. } => expr.children_iter().any(surely_advances),
        Expr::Alt(options) => options.iter().all(surely_advances),
        _ => false,
    }
}

fn look(assertion: Assertion) -> Option<Look> {
    Some(match assertion {
        Assertion::StartText => Look::Start,
        Assertion::EndText => Look::End,
        Assertion::StartLine { crlf: false } => Look::StartLF,
        Assertion::StartLine { crlf: true } => Look::StartCRLF,
        Assertion::EndLine { crlf: false } => Look::EndLF,
        Assertion::EndLine { crlf: true } => Look::EndCRLF,
        Assertion::WordBoundary => Look::WordAscii,
        Assertion::NotWordBoundary => Look::WordAsciiNegate,
        Assertion::LeftWordBoundary => Look::WordStartUnicode,
        Assertion::RightWordBoundary => Look::WordEndUnicode,
        Assertion::LeftWordHalfBoundary => Look::WordStartHalfUnicode,
        Assertion::RightWordHalfBoundary => Look::WordEndHalfUnicode,
        Assertion::StartLineOniguruma { .. } | Assertion::EndTextIgnoreTrailingNewlines { .. } => return None,
    })
}
