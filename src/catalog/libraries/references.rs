//! Finds the modules and the paths that a file of code refers to, without running or fully parsing it.
//!
//! A path counts only if the code builds it from its own place, as with `__file__`, `__dirname` or `$0`. So a word in a
//! comment or a message never does. A path that is built in a way that this does not follow is missed, and its skill
//! then needs the `libraries` key.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;

use crate::{catalog::layout::normalize, text};

/// Only the start of a file is read. That is where it imports.
const MAX_READ_BYTES: u64 = 128 << 10;
const MAX_STATEMENT_LINES: usize = 8;
/// A longer statement is data or minified code.
const MAX_STATEMENT_BYTES: usize = 2000;
/// The most paths, and the most imports, that are kept for one file.
const MAX_REFERENCES: usize = 128;

static PYTHON_IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    regex(r#"^from +([\w.]+) +import[ (]+(\w*)|^import +([\w., ]+?) *(?:$|[#;])|import_module\( *["']([\w.]+)["']"#)
});
static NODE_IMPORT: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"\b(?:require|import|from|URL)[ (]*["'`](\.\./[^"'`$]*)["'`]"#));
/// Matches a load by a path that is relative to the working directory.
static RELATIVE_LOAD: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(?:sys\.path\.\w+\((?:\d+, *)?(?:os\.path\.abspath\()?|(?:^|[;&] *)(?:source|\.) +)["']?(\.\.(?:/[\w./-]*)?)"#,
    )
});
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"^(?:(?:const|let|var|export|readonly|local|declare|-\w) +)*(\w+)(?: *: *[\w.\[\]]+)? *=[^=]|^for +(\w+) +in\b",
    )
});
static CODE_NAME: LazyLock<Regex> = LazyLock::new(|| regex(r"import\.meta\.\w+|[A-Za-z_]\w*"));
static SHELL_NAME: LazyLock<Regex> = LazyLock::new(|| regex(r"\$\{?(\w+)"));
/// Matches each step that follows the start of a path: a way up, or text that is added.
static CODE_STEP: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"\.parents\[(\d)\]|\.parent\b|\bpardir\b|\.with_name\b|["'`]([^"'`]*)["'`]"#));
static SHELL_STEP: LazyLock<Regex> = LazyLock::new(|| regex(r#"%/\*|(?:^|["')}])(/[\w./@+-]*)"#));

fn regex(pattern: &str) -> Regex {
    // Unicode classes would make these patterns slow to compile and to match.
    text::pattern(&pattern.replace(r"\w", "[0-9A-Za-z_]").replace(r"\b", r"(?-u:\b)"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Python,
    JavaScript,
    Shell,
}

impl Syntax {
    pub fn of(file: &str) -> Option<Self> {
        match Path::new(file).extension()?.to_str()? {
            "py" => Some(Self::Python),
            "js" | "mjs" | "cjs" | "ts" | "mts" | "cts" => Some(Self::JavaScript),
            "sh" | "bash" | "zsh" => Some(Self::Shell),
            _ => None,
        }
    }
}

/// A path as code builds it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum CodePath {
    /// The path starts at the file of code itself, so `..` is that file's directory.
    FromFile(PathBuf),
    FromSkill(PathBuf),
}

impl CodePath {
    /// The path relative to the skill's directory, given that of the file in which it was found.
    pub fn resolve(&self, file: &Path) -> PathBuf {
        match self {
            Self::FromFile(path) => normalize(&file.join(path)),
            Self::FromSkill(path) => normalize(path),
        }
    }

    fn push(&mut self, step: &str) {
        let (Self::FromFile(path) | Self::FromSkill(path)) = self;
        *path = normalize(&path.join(step.trim_start_matches('/')));
    }
}

#[derive(Debug, Default)]
pub struct References {
    pub paths: BTreeSet<CodePath>,
    /// The Python modules that the file imports, with their dots.
    pub imports: BTreeSet<String>,
    /// Whether the file changes where Python looks for modules, so that any of its `paths` may be such a place.
    pub extends_import_path: bool,
}

impl References {
    /// Reads a file, and so blocks. One that cannot be read refers to nothing.
    pub fn read(path: &Path, syntax: Syntax) -> Self {
        let mut bytes = Vec::new();
        _ = File::open(path).and_then(|file| file.take(MAX_READ_BYTES).read_to_end(&mut bytes));
        Self::of(String::from_utf8_lossy(&bytes).trim_start_matches('\u{FEFF}'), syntax)
    }

    fn of(code: &str, syntax: Syntax) -> Self {
        let has_any = |words: &[&str]| words.iter().any(|word| code.contains(word));
        let mut found =
            Self { extends_import_path: has_any(&["sys.path", "addsitedir", "PYTHONPATH"]), ..Self::default() };
        let knows_its_place =
            has_any(&["__file__", "__dirname", "__filename", "import.meta", "$0", "${0", "BASH_SOURCE", "SKILL_DIR"]);
        let goes_to_own_dir = knows_its_place && has_any(&["cd ", "chdir("]);
        let mut variables = HashMap::new();
        for statement in statements(code, syntax) {
            if syntax == Syntax::Python && statement.contains("import") {
                found.imports.extend(python_imports(&statement));
            }
            if statement.contains("..") {
                let imported = NODE_IMPORT.captures_iter(&statement).filter(|_| syntax == Syntax::JavaScript);
                found.paths.extend(imported.map(|it| CodePath::FromFile(Path::new("..").join(&it[1]))));
                for load in RELATIVE_LOAD.captures_iter(&statement) {
                    found.paths.insert(CodePath::FromSkill(load[1].into()));
                    // The script may have gone to its own directory first, as with `cd "$(dirname "$0")"`.
                    found.paths.extend(goes_to_own_dir.then(|| CodePath::FromFile(Path::new("..").join(&load[1]))));
                }
            }
            if knows_its_place {
                found.paths.extend(built_paths(&statement, syntax, &mut variables));
            }
        }
        found.paths = found.paths.into_iter().take(MAX_REFERENCES).collect();
        found.imports = found.imports.into_iter().take(MAX_REFERENCES).collect();
        found
    }
}

/// The lines of code without comments and docstrings. A line that leaves a parenthesis open is joined with the next
/// ones.
fn statements(code: &str, syntax: Syntax) -> Vec<String> {
    let (mut statements, mut is_in_docstring) = (Vec::<String>::new(), false);
    let (mut open, mut joined) = (0, 0);
    for line in code.lines().map(str::trim) {
        let was_in_docstring = is_in_docstring;
        if syntax == Syntax::Python {
            is_in_docstring ^= (line.matches(r#"""""#).count() + line.matches("'''").count()) % 2 == 1;
        }
        let (comment, trailing) = if syntax == Syntax::JavaScript { ("//", " //") } else { ("#", " #") };
        let is_block_comment = syntax == Syntax::JavaScript && (line.starts_with("/*") || line.starts_with('*'));
        if was_in_docstring || line.starts_with(r#"""""#) || line.starts_with(comment) || is_block_comment {
            continue;
        }
        let line = line.split(trailing).next().unwrap_or_default();
        match statements.last_mut() {
            Some(last) if open > 0 && joined < MAX_STATEMENT_LINES => {
                last.extend([" ", line]);
                joined += 1;
            }
            _ => {
                statements.push(line.into());
                (open, joined) = (0, 1);
            }
        }
        open += line.matches('(').count() as isize - line.matches(')').count() as isize;
        // A brace opens the body of a function that is passed as an argument, which has statements of its own.
        if line.ends_with('{') {
            open = 0;
        }
    }
    let parts = statements.iter().filter(|it| it.len() <= MAX_STATEMENT_BYTES).flat_map(|it| it.split(';'));
    parts.map(|part| part.trim().to_owned()).collect()
}

fn python_imports(statement: &str) -> Vec<String> {
    let Some(found) = PYTHON_IMPORT.captures(statement) else { return Vec::new() };
    let modules = match (found.get(1), found.get(3).or(found.get(4))) {
        (Some(package), _) => vec![format!("{}.{}", package.as_str(), &found[2])],
        (_, list) => {
            let items = list.iter().flat_map(|list| list.as_str().split(','));
            items.filter_map(|item| Some(item.split_whitespace().next()?.into())).collect()
        }
    };
    modules.into_iter().filter(|module| !module.starts_with('.')).collect()
}

/// The paths that a statement builds. If it assigns one, `variables` remembers that for the statements after it.
fn built_paths(statement: &str, syntax: Syntax, variables: &mut HashMap<String, CodePath>) -> Vec<CodePath> {
    let assigned = ASSIGNMENT.captures(statement).and_then(|found| found.get(1).or(found.get(2)));
    let expression = &statement[assigned.map_or(0, |name| name.end())..];
    let names = if syntax == Syntax::Shell { &SHELL_NAME } else { &CODE_NAME };
    let starts: Vec<_> = (names.find_iter(expression))
        .filter(|name| !expression[..name.start()].ends_with('.'))
        .filter_map(|name| {
            Some((name.range(), start_of_path(name.as_str().trim_start_matches(['$', '{']), variables)?))
        })
        .collect();
    let mut paths = Vec::new();
    for (position, (at, start)) in starts.iter().enumerate() {
        let before = &expression[position.checked_sub(1).map_or(0, |previous| starts[previous].0.end)..at.start];
        let after = &expression[at.end..starts.get(position + 1).map_or(expression.len(), |(next, _)| next.start)];
        let mut path = start.clone();
        before.matches("dirname").for_each(|_| path.push(".."));
        // `new URL("../lib", import.meta.url)` has its steps before its start.
        if let Some(relative) = before.rsplit_once("URL(").and_then(|(_, rest)| rest.split(['"', '\'', '`']).nth(1)) {
            path.push(&format!("../{relative}"));
        }
        steps(after, syntax).iter().for_each(|step| path.push(step));
        paths.push(path);
    }
    match (assigned, paths.last()) {
        (Some(name), Some(path)) => _ = variables.insert(name.as_str().into(), path.clone()),
        (Some(name), None) => _ = variables.remove(name.as_str()),
        (None, _) => {}
    }
    paths
}

fn start_of_path(name: &str, variables: &HashMap<String, CodePath>) -> Option<CodePath> {
    variables.get(name).cloned().or_else(|| match name {
        "__file__" | "__filename" | "import.meta.url" | "import.meta.filename" | "0" | "BASH_SOURCE" => {
            Some(CodePath::FromFile(PathBuf::new()))
        }
        "__dirname" | "import.meta.dirname" | "import.meta.dir" => Some(CodePath::FromFile("..".into())),
        "SKILL_DIR" => Some(CodePath::FromSkill(PathBuf::new())),
        _ => None,
    })
}

/// The steps that the code after the start of a path adds to it.
fn steps(code: &str, syntax: Syntax) -> Vec<String> {
    if syntax == Syntax::Shell {
        return SHELL_STEP.captures_iter(code).map(|step| step.get(1).map_or("..", |it| it.as_str()).into()).collect();
    }
    // The start may be inside a string, as in `f"{ROOT}/lib"` or `os.environ["SKILL_DIR"]`.
    let (in_string, code) = match code.trim_start_matches(')').starts_with(['}', '"', '\'']) {
        true => code.split_once(['"', '\'', '`']).unwrap_or((code, "")),
        false => ("", code),
    };
    let step = |found: regex::Captures| match (found.get(1), found.get(2)) {
        (Some(level), _) => "../".repeat(level.as_str().parse().map_or(1, |level: usize| level + 1)),
        (_, Some(text)) => text.as_str().into(),
        _ => "..".into(),
    };
    // What follows the call that takes the path, such as a method's argument, is no part of it.
    let code = [".read", ".open", ".exists", ".is_", " not in ", " in ", ".glob", ".write"]
        .iter()
        .fold(code, |code, end| code.split(end).next().unwrap_or_default());
    let in_string = in_string.trim_start_matches([')', '}']).to_owned();
    [in_string].into_iter().chain(CODE_STEP.captures_iter(code).map(step)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(file: &str, code: &str) -> Vec<PathBuf> {
        let references = References::of(code, Syntax::of(file).unwrap());
        references.paths.iter().map(|path| path.resolve(&Path::new("scripts").join(file))).collect()
    }

    #[test]
    fn the_usual_ways_to_build_a_path_are_followed() {
        for (file, code) in [
            ("a.py", r#"sys.path.insert(0, str(Path(__file__).resolve().parent.parent.parent / "lib"))"#),
            ("a.py", "ROOT: Path = Path(__file__).parents[2]  # the top\nsys.path.append(f'{ROOT}/lib')"),
            (
                "a.py",
                "HERE = os.path.dirname(os.path.abspath(__file__))\nx = os.path.join(\nHERE, os.pardir,\n'..', 'lib')",
            ),
            ("a.py", "import sys; sys.path.append(dirname(dirname(dirname(__file__))) + '/lib')"),
            ("a.py", "sys.path.append(os.path.join(os.environ['SKILL_DIR'], '..', 'lib'))"),
            ("a.py", "sys.path.insert(0, '../lib')"),
            ("a.js", "const { a } = require('../../lib')"),
            ("a.ts", "import {\n  a,\n} from \"../../lib\";"),
            ("a.js", "require(path.join(__dirname, '..', '..', 'lib'))"),
            (
                "a.mjs",
                "const __dirname = path.dirname(fileURLToPath(import.meta.url));\nimport(`${__dirname}/../../lib`)",
            ),
            ("a.mjs", "const top = fileURLToPath(new URL('../..', import.meta.url))\njoin(top, 'lib')"),
            ("a.sh", r#"source "$(dirname "$0")/../../lib""#),
            ("a.sh", "DIR=\"$(cd \"$(dirname \"${BASH_SOURCE[0]}\")/..\" 2>/dev/null && pwd)\"\n. \"${DIR}\"/../lib"),
            ("a.sh", r#"python3 "${0%/*}/../../lib" /tmp/out"#),
        ] {
            assert!(paths(file, code).contains(&"../lib".into()), "{code} gave {:?}", paths(file, code));
        }
    }

    #[test]
    fn comments_docstrings_and_messages_refer_to_nothing() {
        let code = "# import a\n\"\"\"\nimport b\nPath(__file__) / '../../c'\n\"\"\"\n\
                    print('see ../../d, import e')\nimport f.g as h, i";
        let references = References::of(code, Syntax::Python);
        assert_eq!((Vec::from_iter(references.imports), references.paths.len()), (vec!["f.g".into(), "i".into()], 0));
        assert!(paths("a.js", "// require('../../a')\n/*\n * import '../../b'\n */").is_empty());
    }
}
