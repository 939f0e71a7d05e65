//! Runs a compiled pattern by backtracking, and counts every step.

use regex_automata::util::look::{Look, LookMatcher};

use super::program::{Address, Instruction, Program, REGISTERS_PER_GROUP, Register};

/// The most entries on the stack, which then takes 32 MiB.
const MAX_STACK: usize = 1 << 20;
/// What an instruction costs, where reading one more character in a run costs 1.
const INSTRUCTION_STEPS: usize = 2;
/// The content of a register that has not been written.
const UNSET: usize = usize::MAX;

/// Whether the program matches anywhere in `text`, and how many steps it took to tell. Returns `None` if that takes more
/// than `max_steps`, or too much memory.
pub fn search(program: &Program, text: &str, max_steps: usize) -> Option<(bool, usize)> {
    let mut matcher = Matcher {
        instructions: &program.instructions,
        text,
        looks: LookMatcher::new(),
        registers: vec![UNSET; program.registers],
        stack: Vec::new(),
        steps_left: max_steps,
    };
    let is_anchored = matches!(program.instructions[0], Instruction::Assert(Look::Start));
    for start in (0..=if is_anchored { 0 } else { text.len() }).filter(|&start| text.is_char_boundary(start)) {
        if matcher.run(0, start, false).ok()?.is_some() {
            return Some((true, max_steps - matcher.steps_left));
        }
    }
    Some((false, max_steps - matcher.steps_left))
}

struct GaveUp;

/// What to do when the current attempt fails.
enum Fallback {
    Resume {
        next: Address,
        at: usize,
    },
    /// Goes on one character before `at`, which is where a run last ended. The run cannot end before `shortest`.
    ShortenRun {
        next: Address,
        at: usize,
        shortest: usize,
    },
    Restore {
        register: Register,
        content: usize,
    },
}

struct Matcher<'a> {
    instructions: &'a [Instruction],
    text: &'a str,
    looks: LookMatcher,
    registers: Vec<usize>,
    stack: Vec<Fallback>,
    steps_left: usize,
}

impl Matcher<'_> {
    /// Matches from the instruction `next` and the position `at`, and returns where the first match ends. It calls
    /// itself only for a look-around or an atomic group, so the pattern bounds the depth and the text does not.
    fn run(&mut self, mut next: Address, mut at: usize, is_backward: bool) -> Result<Option<usize>, GaveUp> {
        let base = self.stack.len();
        loop {
            self.spend(INSTRUCTION_STEPS)?;
            if let Instruction::Succeed = self.instructions[next] {
                // The other ways to match are given up, but a later failure must still restore the registers.
                self.spend(self.stack.len() - base)?;
                self.stack.extract_if(base.., |it| !matches!(it, Fallback::Restore { .. })).for_each(drop);
                return Ok(Some(at));
            }
            match self.step(next, at, is_backward)?.or_else(|| self.fall_back(base)) {
                Some(state) => (next, at) = state,
                None => return Ok(None),
            }
        }
    }

    /// Executes one instruction, and returns the next one with its position, or `None` if this attempt fails.
    fn step(&mut self, here: Address, at: usize, is_backward: bool) -> Result<Option<(Address, usize)>, GaveUp> {
        let (text, next) = (self.text, here + 1);
        Ok(match self.instructions[here] {
            Instruction::Succeed => unreachable!("`run` handles it"),
            Instruction::Character(ref set) => {
                self.read(at, is_backward).filter(|(character, _)| set.contains(*character)).map(|(_, at)| (next, at))
            }
            Instruction::Run { ref set, min, max } => {
                let (mut count, mut end, mut shortest) = (0, at, at);
                for character in text[at..].chars() {
                    if count == max || !set.contains(character) {
                        break;
                    }
                    (count, end) = (count + 1, end + character.len_utf8());
                    if count == min {
                        shortest = end;
                    }
                }
                self.spend(count)?;
                if count > min {
                    self.push(Fallback::ShortenRun { next, at: end, shortest })?;
                }
                (count >= min).then_some((next, end))
            }
            Instruction::Assert(look) => self.looks.matches(look, text.as_bytes(), at).then_some((next, at)),
            Instruction::Fork { first, second } => self.fork(first, second, at)?,
            Instruction::Jump(target) => Some((target, at)),
            Instruction::LookAround { is_behind, is_negated, next: after } => {
                (self.run(next, at, is_behind)?.is_some() != is_negated).then_some((after, at))
            }
            Instruction::Atomic { next: after } => self.run(next, at, is_backward)?.map(|end| (after, end)),
            Instruction::EnterGroup(group) => {
                self.set(group + 2, at)?;
                Some((next, at))
            }
            Instruction::LeaveGroup(group) => {
                let entered = self.registers[group + 2];
                self.set(group, entered.min(at))?;
                self.set(group + 1, entered.max(at))?;
                Some((next, at))
            }
            Instruction::Backreference { group, ignores_case } => {
                self.read_again(group, ignores_case, at, is_backward)?.map(|at| (next, at))
            }
            Instruction::IfMatched { group, otherwise } => {
                Some((if self.registers[group] == UNSET { otherwise } else { next }, at))
            }
            Instruction::EnterLoop(count) => {
                self.set(count, 0)?;
                self.set(count + 1, UNSET)?;
                Some((next, at))
            }
            Instruction::Loop { count, min, max, is_greedy, exit } => match self.registers[count] {
                rounds if rounds < min => Some((next, at)),
                // A round that read nothing could be repeated for ever.
                rounds if rounds >= max || self.registers[count + 1] == at => Some((exit, at)),
                _ if is_greedy => self.fork(next, exit, at)?,
                _ => self.fork(exit, next, at)?,
            },
            Instruction::BeginRound(count) => {
                self.set(count, self.registers[count] + 1)?;
                self.set(count + 1, at)?;
                Some((next, at))
            }
            Instruction::ClearGroups(ref groups) => {
                self.spend(groups.len())?;
                groups.clone().step_by(REGISTERS_PER_GROUP).try_for_each(|group| self.set(group, UNSET))?;
                Some((next, at))
            }
            Instruction::EndRound { count, min } => {
                (self.registers[count] <= min || self.registers[count + 1] != at).then_some((next, at))
            }
        })
    }

    /// Returns the latest alternative above `base` on the stack, with the registers as they were then.
    fn fall_back(&mut self, base: usize) -> Option<(Address, usize)> {
        while self.stack.len() > base {
            match self.stack.pop()? {
                Fallback::Restore { register, content } => self.registers[register] = content,
                Fallback::Resume { next, at } => return Some((next, at)),
                Fallback::ShortenRun { next, at, shortest } => {
                    let at = self.text.floor_char_boundary(at - 1);
                    if at > shortest {
                        self.stack.push(Fallback::ShortenRun { next, at, shortest });
                    }
                    return Some((next, at));
                }
            }
        }
        None
    }

    /// The character next to `at`, and the position on its other side.
    fn read(&self, at: usize, is_backward: bool) -> Option<(char, usize)> {
        match is_backward {
            true => self.text[..at].chars().next_back().map(|character| (character, at - character.len_utf8())),
            false => self.text[at..].chars().next().map(|character| (character, at + character.len_utf8())),
        }
    }

    /// Reads the text that a group matched once more, and returns the position after it.
    fn read_again(
        &mut self,
        group: Register,
        ignores_case: bool,
        mut at: usize,
        is_backward: bool,
    ) -> Result<Option<usize>, GaveUp> {
        let Some(captured) = self.text.get(self.registers[group]..self.registers[group + 1]) else { return Ok(None) };
        let mut wanted = captured.chars();
        while let Some(wanted) = if is_backward { wanted.next_back() } else { wanted.next() } {
            self.spend(1)?;
            let is_same =
                |found: char| found == wanted || ignores_case && found.to_lowercase().eq(wanted.to_lowercase());
            match self.read(at, is_backward) {
                Some((found, after)) if is_same(found) => at = after,
                _ => return Ok(None),
            }
        }
        Ok(Some(at))
    }

    fn fork(&mut self, first: Address, second: Address, at: usize) -> Result<Option<(Address, usize)>, GaveUp> {
        self.push(Fallback::Resume { next: second, at })?;
        Ok(Some((first, at)))
    }

    fn set(&mut self, register: Register, content: usize) -> Result<(), GaveUp> {
        let content = std::mem::replace(&mut self.registers[register], content);
        self.push(Fallback::Restore { register, content })
    }

    fn push(&mut self, fallback: Fallback) -> Result<(), GaveUp> {
        if self.stack.len() == MAX_STACK {
            return Err(GaveUp);
        }
        self.stack.push(fallback);
        Ok(())
    }

    fn spend(&mut self, steps: usize) -> Result<(), GaveUp> {
        if steps > self.steps_left {
            return Err(GaveUp);
        }
        self.steps_left -= steps;
        Ok(())
    }
}
