//! The score that the best skill must reach, unless the request or the settings give one.

use super::semantic::SkillEmbedding;
use crate::skill::Skill;

/// The threshold in each mode, for a skill with no scenes, and for one with many in a large catalog.
const HYBRID: [f32; 2] = [0.22, 0.425];
const LEXICAL: [f32; 2] = [0.07, 0.16];
/// The threshold is highest when the best skill has this many scenes, and the catalog this many skills.
const SCENES_AT_MAX: usize = 5;
const SKILLS_AT_MAX: f32 = 150.0;
/// A skill whose texts are much alike is near to its own requests too, so it can demand more. The threshold moves by
/// this much of the difference between its cohesion and the usual one.
const COHESION_WEIGHT: f32 = 0.2;
const USUAL_COHESION: f32 = 0.45;

pub fn lowest(is_hybrid: bool) -> f32 {
    if is_hybrid { HYBRID[0] } else { LEXICAL[0] }
}

/// The threshold rises with the best skill's scenes, because they bring every request nearer to it, and with the size
/// of the catalog, because among more skills one is nearer by chance. In lexical mode it has no `embedding`.
pub fn default(best: &Skill, skills: usize, embedding: Option<&SkillEmbedding>) -> f32 {
    let [low, high] = if embedding.is_some() { HYBRID } else { LEXICAL };
    let scenes = best.applicable_scenes.len().min(SCENES_AT_MAX) as f32 / SCENES_AT_MAX as f32;
    let for_cohesion = embedding.and_then(|it| it.cohesion).map_or(0.0, |it| COHESION_WEIGHT * (it - USUAL_COHESION));
    let catalog_size = ((skills.max(1) as f32).ln() / SKILLS_AT_MAX.ln()).min(1.0);
    low + scenes * ((high - low) * catalog_size + for_cohesion)
}
