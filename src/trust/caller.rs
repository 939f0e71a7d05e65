//! Callers, their roles, and whose records and approvals they may see.

use std::{borrow::Cow, sync::Arc};

use super::user_credentials::UserCredentials;
use crate::{
    config::Globs,
    envelope::{Code, Failure},
    json::{JsonText, JsonView},
    principal::Principal,
    text,
};

pub use crate::store::DEFAULT_PROJECT;

/// The name of the one caller of a gateway that has no keys yet.
pub(super) const LOCAL: &str = "local";

/// The name of the caller that uses the `admin_key` setting.
pub(super) const ADMIN: &str = "admin";

/// Allow lists are limited because one can come from a request, and compiling it takes time and stack.
const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_CHARS: usize = 200;

/// These claims only tell one token from the next of the same rights. The last three are Microsoft Entra's.
const PER_TOKEN_CLAIMS: &str = "exp iat nbf jti nonce at_hash c_hash s_hash uti rh aio";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, clap::ValueEnum)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// Lists and calls skills, and reads its own invocations and approvals
    Agent,
    /// Decides its project's approvals
    Approver,
    /// Reads its project's records
    Auditor,
    /// Does everything in every project, and reloads and resolves
    Admin,
}

impl Role {
    const fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// Whose records or approvals a caller sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope<'a> {
    All,
    Project(&'a str),
    /// Only those of the caller with this name.
    Own(&'a str),
}

/// Who sent a request, with its roles and the skills that it may use. It is cheap to clone.
#[derive(Debug, Clone)]
pub struct Caller {
    pub name: Arc<str>,
    /// The caller's project, which is `default` when none was given.
    pub project: Arc<str>,
    /// The claims of the caller's verified token. They are null for a caller that has none.
    pub claims: JsonText,
    /// The end user who this caller is, if it is one.
    pub end_user: Option<Arc<str>>,
    /// The end user's own credentials, from the request's headers.
    pub credentials: UserCredentials,
    /// One bit for each role.
    roles: u8,
    /// The skills that the key or token allows. `None` allows every skill.
    allowed: Option<Arc<Globs>>,
    /// The skills that the request's `X-Allow-Skills` header narrows that to.
    narrowed: Option<Arc<Globs>>,
}

impl Caller {
    pub fn new(name: &str, project: &str, roles: impl IntoIterator<Item = Role>, allowed: Option<Globs>) -> Self {
        let roles = roles.into_iter().fold(0, |bits, role| bits | role.bit());
        Self {
            name: name.into(),
            project: project.into(),
            claims: JsonText::NULL,
            end_user: None,
            credentials: UserCredentials::default(),
            roles,
            allowed: allowed.map(Arc::new),
            narrowed: None,
        }
    }

    /// The caller of an open gateway, which is one that has no keys yet.
    pub fn local() -> Self {
        Self::new(LOCAL, DEFAULT_PROJECT, [Role::Admin], None)
    }

    /// Who is asking, when this caller acts for that end user.
    pub fn principal<'a>(&'a self, on_behalf_of: Option<&'a str>) -> Principal<'a> {
        Principal { caller: &self.name, project: &self.project, on_behalf_of }
    }

    /// The end user of a request that names this one, or none. A caller who is an end user cannot name another.
    pub fn acting_for<'a>(&'a self, named: Option<&'a str>) -> Result<Option<&'a str>, Failure> {
        match (self.end_user.as_deref(), named) {
            (Some(own), Some(named)) if own != named => {
                let message = format!(
                    "This key or token belongs to the end user `{own}`, and cannot act for another. Leave out the \
                     header X-On-Behalf-Of."
                );
                Err(Failure::new(Code::Forbidden, message))
            }
            (own, named) => Ok(own.or(named)),
        }
    }

    /// The claims that stay the same when the caller's token is renewed.
    pub fn lasting_claims(&self) -> impl Iterator<Item = (Cow<'_, str>, JsonView<'_>)> {
        self.claims.view().entries().filter(|(name, _)| !text::is_in(PER_TOKEN_CLAIMS, name))
    }

    /// Whether this caller was let in because the gateway is open. No key or token can have its name.
    pub fn is_local(&self) -> bool {
        &*self.name == LOCAL
    }

    pub(super) fn narrow(self, skills: Globs) -> Self {
        Self { narrowed: Some(Arc::new(skills)), ..self }
    }

    /// An admin has every role.
    pub fn has(&self, role: Role) -> bool {
        self.roles & (role.bit() | Role::Admin.bit()) != 0
    }

    pub fn require(&self, role: Role) -> Result<(), Failure> {
        self.require_any(&[role])
    }

    /// Fails with `forbidden` unless the caller has one of these roles.
    pub fn require_any(&self, roles: &[Role]) -> Result<(), Failure> {
        if roles.iter().any(|role| self.has(*role)) {
            return Ok(());
        }
        let names: Vec<_> = roles.iter().map(Role::to_string).collect();
        let message = format!(
            "This needs the `{}` role, which the caller `{}` does not have. Use a key or token that has it.",
            names.join("` or `"),
            self.name
        );
        Err(Failure::new(Code::Forbidden, message).with("roles", names))
    }

    /// Whether the allow lists admit a skill, by its own name.
    pub fn allows(&self, skill: &str) -> bool {
        self.allowed.iter().chain(&self.narrowed).all(|globs| globs.matches(skill))
    }

    /// Whether `allows` is true of every name.
    pub fn allows_all(&self) -> bool {
        self.allowed.is_none() && self.narrowed.is_none()
    }

    /// `project_role` is the role that sees a whole project: `Auditor` for records, `Approver` for approvals.
    pub fn scope(&self, project_role: Role) -> Scope<'_> {
        if self.has(Role::Admin) {
            Scope::All
        } else if self.has(project_role) {
            Scope::Project(&self.project)
        } else {
            Scope::Own(&self.name)
        }
    }

    /// Whether this caller may read a record or an approval of `owner`. Its skill must also pass [`Self::allows`].
    pub fn may_read(&self, project_role: Role, owner: Principal) -> bool {
        // Tokens with one subject can name different end users, and so can a key's name that is used again.
        let is_own_user = self.end_user.as_deref().is_none_or(|user| owner.on_behalf_of == Some(user));
        match self.scope(project_role) {
            Scope::All => true,
            Scope::Project(own) => own == owner.project,
            Scope::Own(name) => name == owner.caller && is_own_user && self.has(Role::Agent),
        }
    }
}

/// Compiles an allow list. The error completes a sentence about where the list came from.
pub(super) fn allow_list(patterns: &[impl AsRef<str>]) -> Result<Globs, String> {
    if patterns.len() > MAX_PATTERNS {
        return Err(format!("has more than {MAX_PATTERNS} patterns; use wider ones, such as `inventory:*`"));
    }
    if let Some(long) = patterns.iter().find(|pattern| pattern.as_ref().chars().count() > MAX_PATTERN_CHARS) {
        let start = text::clip(long.as_ref(), 40);
        return Err(format!("has a pattern of more than {MAX_PATTERN_CHARS} characters: `{start}`"));
    }
    Globs::new(patterns).map_err(|error| format!("is not a list of patterns such as `inventory:*`: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn globs(patterns: &[&str]) -> Globs {
        allow_list(patterns).unwrap()
    }

    #[test]
    fn narrowing_never_widens() {
        let caller = Caller::new("bot", "shop", [Role::Agent], Some(globs(&["cart:*", "stock"])));
        let narrowed = caller.narrow(globs(&["cart:read", "refund"]));
        let allowed = ["cart:read", "cart:write", "stock", "refund"].map(|skill| narrowed.allows(skill));
        assert_eq!(allowed, [true, false, false, false]);
    }

    #[test]
    fn each_role_reads_only_its_share() {
        let reads = |role| {
            let caller = Caller::new("me", "shop", [role], None);
            [("me", "shop"), ("you", "shop"), ("you", "bank")]
                .map(|(caller, project)| Principal { caller, project, on_behalf_of: None })
                .map(|owner| caller.may_read(Role::Auditor, owner))
        };
        assert_eq!(reads(Role::Agent), [true, false, false]);
        assert_eq!(reads(Role::Approver), [false, false, false]);
        assert_eq!(reads(Role::Auditor), [true, true, false]);
        assert_eq!(reads(Role::Admin), [true, true, true]);
    }

    #[test]
    fn refuses_allow_lists_that_are_costly_to_compile() {
        assert!(allow_list(&["a"; 257]).unwrap_err().contains("256"));
        assert!(allow_list(&["{".repeat(201)]).unwrap_err().contains("200"));
    }
}
