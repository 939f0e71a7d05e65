//! Parses a crate, and resolves each path outside its tests to the module that defines the item.
//!
//! This is a small part of what the compiler does. It follows `use`, renames and globs. It does not follow method calls
//! or macros that are in scope without a path, and it treats a `use` in a function as the whole module's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::Path,
};

use syn::{
    Attribute, Item, Meta, Token, UseTree,
    buffer::{Cursor, TokenBuffer},
    punctuated::Punctuated,
    visit::{self, Visit},
};

/// A module's names from the crate's root down. The root's is empty.
pub type ModulePath = Vec<String>;

/// The segments of a path as the source writes it, such as `super::Store`.
type WrittenPath = Vec<String>;

/// Where an item is defined.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Module(ModulePath),
    /// Another crate, or a name that the module does not declare, such as `Self` or `Vec`.
    Crate(String),
}

pub struct Import {
    pub from: ModulePath,
    pub target: Target,
    written: WrittenPath,
}

impl fmt::Display for Import {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} uses {}", self.from.join("::"), self.written.join("::"))
    }
}

/// What a path names.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Named {
    Module(ModulePath),
    Item(Target),
}

#[derive(Default)]
pub struct Source {
    modules: BTreeMap<ModulePath, Module>,
}

#[derive(Default)]
struct Module {
    /// The names of the items that it defines, other than modules.
    items: BTreeSet<String>,
    /// The name that each `use` brings into scope, and its path.
    uses: BTreeSet<(String, WrittenPath)>,
    globs: BTreeSet<WrittenPath>,
    /// The paths in its types, expressions, attributes and macros.
    mentions: BTreeSet<WrittenPath>,
}

/// The lookups in progress, as a module and a name. Two modules may glob each other, so a lookup can lead back to itself.
type Lookups = Vec<(ModulePath, String)>;

impl Source {
    /// Reads `lib.rs` in `dir`, and the modules that it declares.
    pub fn read(dir: &Path) -> Self {
        let mut source = Self::default();
        source.add_module(Vec::new(), &parse(&dir.join("lib.rs")), dir);
        source
    }

    pub fn top_level_modules(&self) -> BTreeSet<&str> {
        self.modules.keys().filter_map(|path| path.first()).map(String::as_str).collect()
    }

    pub fn imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (from, module) in &self.modules {
            let used: BTreeSet<_> = module.uses.iter().map(|(_, path)| path).chain(&module.globs).collect();
            for written in used.iter().copied().chain(module.mentions.iter().filter(|path| !used.contains(path))) {
                for named in self.resolve(from, written, &mut Lookups::new()) {
                    let target = match named {
                        Named::Item(target) => target,
                        Named::Module(path) if used.contains(written) => Target::Module(path),
                        // Outside `use`, a path that ends at a module is a variable with the module's name.
                        Named::Module(_) => continue,
                    };
                    imports.push(Import { from: from.clone(), target, written: written.clone() });
                }
            }
        }
        imports
    }

    /// `dir` holds the files of the module's children.
    fn add_module(&mut self, path: ModulePath, items: &[Item], dir: &Path) {
        let mut module = Module::default();
        for item in items.iter().filter(|item| !is_for_tests(attributes(item))) {
            let Item::Mod(child) = item else {
                module.items.extend(defined_name(item).map(ToString::to_string));
                module.visit_item(item);
                continue;
            };
            let name = child.ident.to_string();
            let files = [dir.join(format!("{name}.rs")), dir.join(&name).join("mod.rs")];
            let items = match &child.content {
                Some((_, items)) => items,
                None => &parse(files.iter().find(|file| file.exists()).unwrap_or(&files[0])),
            };
            self.add_module(child_of(&path, &name), items, &dir.join(&name));
        }
        self.modules.insert(path, module);
    }

    /// A path can name several things, because a function may share its module's name and `cfg` may choose between items.
    fn resolve(&self, from: &ModulePath, path: &[String], lookups: &mut Lookups) -> BTreeSet<Named> {
        let mut found = self.look_up(from, &path[0], lookups);
        if found.is_empty() && path.len() > 1 {
            return [Named::Item(Target::Crate(path[0].clone()))].into();
        }
        for segment in &path[1..] {
            let modules: Vec<_> = found.iter().filter_map(Named::as_module).collect();
            if modules.is_empty() {
                // The rest of the path names a variant or an associated item.
                break;
            }
            found = modules.into_iter().flat_map(|module| self.look_up_member(module, segment, lookups)).collect();
        }
        found
    }

    /// A name that is written as a member of a module and cannot be found there is taken as one that a macro defines.
    fn look_up_member(&self, module: &ModulePath, name: &str, lookups: &mut Lookups) -> BTreeSet<Named> {
        let found = self.look_up(module, name, lookups);
        if found.is_empty() { [Named::Item(Target::Module(module.clone()))].into() } else { found }
    }

    fn look_up(&self, path: &ModulePath, name: &str, lookups: &mut Lookups) -> BTreeSet<Named> {
        match name {
            "crate" => return [Named::Module(Vec::new())].into(),
            "self" => return [Named::Module(path.clone())].into(),
            "super" => return [Named::Module(path[..path.len().saturating_sub(1)].to_vec())].into(),
            _ => {}
        }
        let (module, child, mut found) = (&self.modules[path], child_of(path, name), BTreeSet::new());
        if self.modules.contains_key(&child) {
            found.insert(Named::Module(child));
        }
        if module.items.contains(name) {
            found.insert(Named::Item(Target::Module(path.clone())));
        }
        let lookup = (path.clone(), name.to_owned());
        if lookups.contains(&lookup) {
            return found;
        }
        lookups.push(lookup);
        for (_, used) in module.uses.iter().filter(|(brought, _)| brought == name) {
            found.extend(self.resolve(path, used, lookups));
        }
        if found.is_empty() {
            for glob in module.globs.iter().filter(|glob| glob[0] != name) {
                for named in self.resolve(path, glob, lookups) {
                    found.extend(named.as_module().into_iter().flat_map(|it| self.look_up(it, name, lookups)));
                }
            }
        }
        lookups.pop();
        found
    }
}

impl Named {
    fn as_module(&self) -> Option<&ModulePath> {
        match self {
            Self::Module(path) => Some(path),
            Self::Item(_) => None,
        }
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let mut bring = |name: &syn::Ident, alias: Option<&syn::Ident>| {
            let path = if name == "self" { prefix.to_vec() } else { child_of(prefix, &name.to_string()) };
            self.uses.insert((alias.map_or_else(|| path[path.len() - 1].clone(), ToString::to_string), path));
        };
        match tree {
            UseTree::Name(leaf) => bring(&leaf.ident, None),
            UseTree::Rename(leaf) => bring(&leaf.ident, Some(&leaf.rename)),
            UseTree::Glob(_) => _ = self.globs.insert(prefix.to_vec()),
            UseTree::Path(step) => self.add_use(&child_of(prefix, &step.ident.to_string()), &step.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_use(prefix, tree)),
        }
    }

    /// Finds the paths in the tokens of a macro or an attribute, which have no syntax tree.
    fn add_tokens(&mut self, mut cursor: Cursor) {
        let mut follows_dot = false;
        while let Some((_, next)) = cursor.token_tree() {
            let is_dot = cursor.punct().is_some_and(|(punct, _)| punct.as_char() == '.');
            if let Some((inside, ..)) = cursor.any_group() {
                self.add_tokens(inside);
            }
            cursor = match path_at(cursor) {
                Some((path, rest)) => {
                    // A lone name after a dot is a field or a method.
                    if path.len() > 1 || !follows_dot {
                        self.mentions.insert(path);
                    }
                    rest
                }
                None => next,
            };
            follows_dot = is_dot;
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.add_tokens(TokenBuffer::new2(invocation.tokens.clone()).begin());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.visit_path(&list.path);
        self.add_tokens(TokenBuffer::new2(list.tokens.clone()).begin());
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_for_tests(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }
}

/// The path that starts at `cursor`, and what follows it.
fn path_at(cursor: Cursor) -> Option<(WrittenPath, Cursor)> {
    fn after_colon(cursor: Cursor) -> Option<Cursor> {
        cursor.punct().filter(|(punct, _)| punct.as_char() == ':').map(|(_, rest)| rest)
    }
    let (first, mut rest) = cursor.ident()?;
    let mut path = vec![first.to_string()];
    while let Some((segment, after)) = after_colon(rest).and_then(after_colon).and_then(Cursor::ident) {
        path.push(segment.to_string());
        rest = after;
    }
    Some((path, rest))
}

fn parse(file: &Path) -> Vec<Item> {
    let code = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    syn::parse_file(&code).unwrap_or_else(|error| panic!("{file:?}: {error}")).items
}

fn child_of(path: &[String], name: &str) -> Vec<String> {
    [path, &[name.to_owned()]].concat()
}

/// Whether the attributes say `cfg(test)` or `cfg(all(test, ..))`.
fn is_for_tests(attributes: &[Attribute]) -> bool {
    fn requires_test(condition: &Meta) -> bool {
        match condition {
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => {
                let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
                parts.unwrap().iter().any(|part| part.path().is_ident("test") || requires_test(part))
            }
            _ => false,
        }
    }
    attributes.iter().any(|attribute| requires_test(&attribute.meta))
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}
