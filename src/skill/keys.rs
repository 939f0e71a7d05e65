//! The keys of a manifest, and how they are recognized in any spelling.

use strum::VariantArray;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum ManifestKey {
    Name,
    SkillId,
    Id,
    Version,
    Description,
    Parameters,
    Output,
    Readonly,
    Timeout,
    Retries,
    Cache,
    Concurrency,
    CallsPerWorker,
    Idempotency,
    ConfirmationRequired,
    DependsOn,
    ResultChars,
    Tags,
    Cost,
    Risk,
    ApplicableScenes,
    NegativeExamples,
    TriggerKeywords,
    RequiresEntities,
    RequiresState,
    Secrets,
    Permissions,
    Run,
    From,
    Expose,
    Pipeline,
    Returns,
    SharedData,
    Lint,
    Libraries,
    Enabled,
}

/// Keys whose loss would let a call do what its author meant to prevent.
const GUARDS: [ManifestKey; 9] = [
    ManifestKey::ConfirmationRequired,
    ManifestKey::Readonly,
    ManifestKey::Idempotency,
    ManifestKey::Concurrency,
    ManifestKey::Permissions,
    ManifestKey::Parameters,
    ManifestKey::Timeout,
    ManifestKey::Secrets,
    ManifestKey::Risk,
];

impl ManifestKey {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Recognizes a key in any letter case, and with any separators.
    pub fn of(spelled: &str) -> Option<Self> {
        match fold(spelled).as_str() {
            "inputschema" => Some(Self::Parameters),
            "outputschema" => Some(Self::Output),
            folded => {
                let letters = |key: &Self| key.as_str().chars().filter(|c| *c != '_');
                Self::VARIANTS.iter().copied().find(|key| letters(key).eq(folded.chars()))
            }
        }
    }

    pub fn is_guard(self) -> bool {
        GUARDS.contains(&self)
    }

    /// The guard that an unknown key was probably meant to be.
    pub fn guard_near(spelled: &str) -> Option<Self> {
        let folded = fold(spelled);
        let rest = |words: &[&str]| words.iter().fold(folded.clone(), |rest, word| rest.replace(word, ""));
        // Other tools have other names for this guard: `requires_approval`, `needs_confirmation`, `confirm`.
        let subject = rest(&["required", "requires", "require", "needed", "needs", "need", "human", "user", "must"]);
        if ["confirmation", "confirm", "approval", "approve"].iter().any(|word| is_typo_of(&subject, word)) {
            return Some(Self::ConfirmationRequired);
        }
        match folded.as_str() {
            "isreadonly" | "readonlyhint" => Some(Self::Readonly),
            "idempotencykey" | "idempotencyrequired" | "idempotencykeyrequired" => Some(Self::Idempotency),
            "maxconcurrency" => Some(Self::Concurrency),
            "params" => Some(Self::Parameters),
            "network" => Some(Self::Permissions),
            "risklevel" => Some(Self::Risk),
            "timeoutms" | "timeoutsecs" | "timeoutseconds" => Some(Self::Timeout),
            _ => GUARDS.into_iter().find(|guard| is_typo_of(&folded, &fold(guard.as_str()))),
        }
    }

    /// The key that an unknown one resembles.
    pub fn near(spelled: &str) -> Option<&'static str> {
        crate::text::nearest(spelled, Self::VARIANTS.iter().map(|key| key.as_str()), 1).pop()
    }
}

/// Whether this is one of the keys of the Agent Skills format that ask nothing of a gateway.
pub fn is_descriptive(spelled: &str) -> bool {
    matches!(fold(spelled).as_str(), "license" | "compatibility" | "metadata")
}

/// A key without its letter case and separators.
pub fn fold(key: &str) -> String {
    key.chars().filter(|c| c.is_alphanumeric()).take(64).flat_map(char::to_lowercase).collect()
}

/// Whether folded text is `word`, or a likely misspelling of it.
pub fn is_typo_of(folded: &str, word: &str) -> bool {
    let allowed = match word.len() {
        ..8 => 1,
        8..16 => 2,
        16.. => 4,
    };
    // The lengths rule out most words, at a fraction of the cost.
    folded.chars().count().abs_diff(word.len()) <= allowed && strsim::damerau_levenshtein(folded, word) <= allowed
}
