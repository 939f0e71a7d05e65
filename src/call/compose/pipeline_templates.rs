//! Renders a pipeline's templates: whether a step runs, the arguments of its calls, and what the pipeline returns.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::Host,
    json::{JsonKind, JsonText},
    memory::Reservation,
    result,
    skill::{INPUT, Pipeline, Skill, Step},
    task::{LARGE_WORK_BYTES, compute},
    template::{self, JsonTemplate, TemplateScope},
    text::MASK,
};

/// The time limit for rendering the arguments of all the items of one `for_each`.
const MAX_RENDERING: Duration = Duration::from_secs(5);

/// The values that templates can name beside the input: the envelope of each step with an alias, `error` and
/// `context`.
pub type Variables<'a> = Vec<(&'a str, JsonText)>;

/// The calls that a step makes, by their arguments.
pub enum StepCalls {
    /// The step's `when` is false.
    Skipped,
    One(JsonText),
    Each(Vec<JsonText>),
}

impl StepCalls {
    fn size(&self) -> usize {
        match self {
            Self::Skipped => 0,
            Self::One(arguments) => arguments.size(),
            Self::Each(items) => items.iter().map(JsonText::size).sum(),
        }
    }
}

/// What the templates of one run of a pipeline are rendered with.
pub struct PipelineTemplates<'a> {
    pub skill: &'a Skill,
    pub arguments: &'a JsonText,
    pub host: &'a dyn Host,
    pub limits: &'a Limits,
}

impl PipelineTemplates<'_> {
    /// The calls that a step makes, and the memory that is held for their arguments.
    pub async fn calls_of(&self, step: &Step, variables: &Variables<'_>) -> Result<(StepCalls, Reservation), Failure> {
        let templates = [&step.when, &step.for_each].into_iter().flatten();
        let paths = templates.flat_map(JsonTemplate::variables).chain(step.variables.iter().cloned()).collect();
        let read_bytes = self.bytes_read(&paths, variables) + step.input.as_ref().map_or(self.arguments.size(), |_| 0);
        // Even a short list can give many items, each with templates of its own.
        let read_bytes = if step.for_each.is_some() { read_bytes.max(LARGE_WORK_BYTES) } else { read_bytes };
        let render = || self.render_calls(step, variables).map(|calls| (calls.size(), calls));
        self.with_room_to_render(read_bytes, render).await
    }

    /// The data that `returns` makes, and the memory that is held for it.
    pub async fn returned_data(
        &self,
        returns: &JsonTemplate,
        variables: &Variables<'_>,
    ) -> Result<(JsonText, Reservation), Failure> {
        let render = || {
            let data = self.render(returns, variables)?.unwrap_or_default();
            self.charge_size(&data, &mut self.size_budget()).map(|()| (data.size(), data))
        };
        self.with_room_to_render(self.bytes_read(&returns.variables(), variables), render).await
    }

    /// Runs templates that read variables of this size. `render` also gives the size of what they made, which is then
    /// held.
    async fn with_room_to_render<T>(
        &self,
        variable_bytes: usize,
        render: impl Fn() -> Result<(usize, T), Failure>,
    ) -> Result<(T, Reservation), Failure> {
        let (memory, mut held) = (self.host.memory(), None);
        loop {
            let room = memory.reserve(template::working_bytes(variable_bytes)).await?;
            let (bytes, rendered) = compute(template::work_for(variable_bytes), &render).await?;
            if let Some(held) = held.or_else(|| memory.try_hold(bytes)) {
                return Ok((rendered, held));
            }
            // It waits with nothing in hand, so that the calls that have the memory can finish, and then renders again.
            drop((rendered, room));
            held = Some(memory.hold(bytes).await?);
        }
    }

    /// Every item's arguments are made first, so that a mistake in them stops the step before any item runs.
    fn render_calls(&self, step: &Step, variables: &Variables) -> Result<StepCalls, Failure> {
        self.check_decides_by_real_values(step, variables)?;
        let when = step.when.as_ref().map(|when| self.render(when, variables)).transpose()?;
        if when.is_some_and(|value| !value.as_ref().is_some_and(is_truthy)) {
            return Ok(StepCalls::Skipped);
        }
        let (mut budget, until) = (self.size_budget(), self.host.deadline().min(Instant::now() + MAX_RENDERING));
        let scope = self.scope(&step.variables, variables);
        let mut arguments = |item: Option<(usize, JsonText)>| {
            let is_item = item.is_some();
            let inner = scope
                .with(item.into_iter().flat_map(|(index, item)| [("item", item), ("index", JsonText::of(&index))]));
            let rendered = step.input.as_ref().map(|input| self.render_in(input, &inner)).transpose()?;
            let arguments = rendered.map_or_else(|| self.input_for(step), Option::unwrap_or_default);
            if is_item && Instant::now() > until {
                return Err(
                    Failure::new(Code::Timeout, "Its templates take too long for so many items.").retryable(false)
                );
            }
            self.charge_size(&arguments, &mut budget).map(|()| arguments)
        };
        let Some(list) = &step.for_each else { return arguments(None).map(StepCalls::One) };
        let most = self.limits.for_each;
        let list = self.render(list, variables)?.unwrap_or_default();
        let (items, count) = (list.view().items(), list.view().items().count());
        if list.view().kind() != JsonKind::Array {
            return Err(author_error(&format!("`for_each` needs a list, and got {}", list.view().type_name())));
        } else if count > most {
            let message = format!("`for_each` takes {most} items (`limits.for_each`), and got {count}. Ask for fewer.");
            return Err(Failure::new(Code::TooLarge, message));
        }
        let each = items.enumerate().map(|(index, item)| arguments(Some((index, list.slice(item)))));
        each.collect::<Result<_, _>>().map(StepCalls::Each)
    }

    /// A step that was replayed has `***` where its record is masked. Whether a later step runs must not depend on that.
    fn check_decides_by_real_values(&self, step: &Step, variables: &Variables) -> Result<(), Failure> {
        let paths = [&step.when, &step.for_each].into_iter().flatten().flat_map(JsonTemplate::variables).collect();
        let scope = self.scope(&paths, variables);
        let is_replayed =
            |alias: &str| scope.get(&format!("{alias}.meta.replayed")).is_some_and(|it| it.json() == "true");
        let is_masked = |path: &&String| {
            path.split('.').next().is_some_and(is_replayed)
                && scope.get(path).is_some_and(|it| it.json().contains(MASK))
        };
        paths.iter().find(is_masked).map_or(Ok(()), |path| {
            let message = format!("It depends on `{path}`, which was replayed with `{MASK}` in place of a value.");
            Err(Failure::new(Code::SkillError, message))
        })
    }

    /// The arguments of a step with no `input_template`: those of the pipeline's that its skill declares.
    fn input_for(&self, step: &Step) -> JsonText {
        let input = self.arguments;
        self.host.find_skill(&step.skill).map_or_else(|| input.clone(), |skill| skill.parameters.select(input.view()))
    }

    fn render(&self, tree: &JsonTemplate, variables: &Variables) -> Result<Option<JsonText>, Failure> {
        self.render_in(tree, &self.scope(&tree.variables(), variables))
    }

    /// The variables that these paths start at.
    fn roots<'b>(&self, paths: &BTreeSet<String>, variables: &Variables<'b>) -> BTreeMap<&'b str, JsonText> {
        let used: BTreeSet<_> = paths.iter().filter_map(|path| path.split('.').next()).collect();
        let input = INPUT.map(|name| (name, self.arguments.clone()));
        // Of two variables with one name the later counts, since an error branch inside another has an `error` of its
        // own.
        input.into_iter().chain(variables.iter().cloned()).filter(|(name, _)| used.contains(name)).collect()
    }

    fn bytes_read(&self, paths: &BTreeSet<String>, variables: &Variables) -> usize {
        self.roots(paths, variables).values().map(JsonText::size).sum()
    }

    fn scope<'b>(&self, paths: &BTreeSet<String>, variables: &Variables<'b>) -> TemplateScope<'b> {
        TemplateScope::new(self.roots(paths, variables), self.limits)
    }

    /// A field whose template names a declared argument that was not given is left out.
    fn render_in(&self, tree: &JsonTemplate, scope: &TemplateScope) -> Result<Option<JsonText>, Failure> {
        let parameters = &self.skill.parameters;
        let is_optional = |path: &str| match Pipeline::parameter(path) {
            Some(name) if self.arguments.view().get(name).is_none() => parameters.declares(name),
            Some(_) => parameters.declares_path(path.split('.').skip(1)),
            None => false,
        };
        tree.render(scope, &is_optional).map_err(|error| match error {
            template::Error::TooLarge | template::Error::TooMuchWork => {
                Failure::new(Code::TooLarge, format!("In a template, {error}. Ask for less."))
            }
            error => author_error(&error.to_string()),
        })
    }

    pub fn size_budget(&self) -> usize {
        self.limits.result.as_u64() as usize
    }

    /// Takes a value's size in characters from the budget, and fails if it does not fit.
    pub fn charge_size(&self, value: &JsonText, budget: &mut usize) -> Result<(), Failure> {
        let too_large = || {
            let most = self.limits.result;
            Failure::new(Code::TooLarge, format!("Its data is larger than {most} (`limits.result`). Ask for less."))
        };
        *budget -= result::chars_within(value.view(), *budget).ok_or_else(too_large)?;
        Ok(())
    }
}

fn is_truthy(value: &JsonText) -> bool {
    let is_zero = value.view().as_number().is_some_and(|digits| digits.parse() == Ok(0.0));
    !is_zero && !matches!(value.json(), "null" | "false" | r#""""# | "[]" | "{}")
}

fn author_error(problem: &str) -> Failure {
    Failure::new(
        Code::SkillError,
        format!("{problem}. If the arguments are right, the pipeline's author must fix this."),
    )
}
