//! Shares a skill's examples among the callers that supply them, and each caller's among its end users, so that none
//! can crowd the others out.

use std::collections::BTreeMap;

/// The most examples of one skill in one project.
pub const EXAMPLES_PER_SKILL: usize = 100;
/// A supplier's examples always count as this many, or a single example from another would void most of them.
const MIN_SHARE: f32 = 16.0;

/// The caller whose call confirmed an example, and the end user that it acted for.
pub type Supplier<'a> = (&'a str, Option<&'a str>);

/// Returns the position of the example to evict: the oldest of the busiest end user of the busiest caller. The
/// examples must be given oldest first.
pub fn next_to_evict(suppliers: &[Supplier]) -> Option<usize> {
    let largest = |groups: Vec<Vec<usize>>| groups.into_iter().min_by_key(|it| (usize::MAX - it.len(), it[0]));
    let of_caller = largest(group(0..suppliers.len(), |at| suppliers[at].0))?;
    largest(group(of_caller, |at| suppliers[at].1)).map(|of_user| of_user[0])
}

/// Returns how much each example counts, which is at most 1. Where a skill has several suppliers, none weighs more than
/// the others together, or than [`MIN_SHARE`] if that is more.
pub fn weights(suppliers: &[Supplier]) -> Vec<f32> {
    let mut weights = vec![1.0; suppliers.len()];
    let callers = group(0..suppliers.len(), |at| suppliers[at].0);
    for of_caller in &callers {
        limit_largest(&group(of_caller.iter().copied(), |at| suppliers[at].1), &mut weights);
    }
    limit_largest(&callers, &mut weights);
    weights
}

fn limit_largest(groups: &[Vec<usize>], weights: &mut [f32]) {
    let totals: Vec<f32> = groups.iter().map(|group| group.iter().map(|at| weights[*at]).sum()).collect();
    let all: f32 = totals.iter().sum();
    for (group, total) in groups.iter().zip(totals).filter(|_| groups.len() > 1) {
        let factor = ((all - total).max(MIN_SHARE) / total).min(1.0);
        group.iter().for_each(|at| weights[*at] *= factor);
    }
}

fn group<K: Ord>(positions: impl IntoIterator<Item = usize>, key: impl Fn(usize) -> K) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    positions.into_iter().for_each(|at| groups.entry(key(at)).or_default().push(at));
    groups.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_neither_evicts_a_smaller_supplier_nor_outweighs_the_rest() {
        let mut random = fastrand::Rng::with_seed(25);
        for _ in 0..50 {
            let honest = (0..random.usize(1..50)).map(|_| (["a", "b"][random.usize(..2)], Some("ann")));
            let mut kept: Vec<Supplier> = honest.collect();
            // The flood comes from a caller of its own, or from another end user of a caller.
            let (honest, flood) = (kept.len(), [("c", None), ("a", Some("eve"))][random.usize(..2)]);
            for _ in 0..300 {
                kept.push(flood);
                if kept.len() > EXAMPLES_PER_SKILL {
                    assert_eq!(kept.remove(next_to_evict(&kept).unwrap()), flood);
                }
            }
            let weights = weights(&kept);
            let flood_weight: f32 = weights[honest..].iter().sum();
            assert!(flood_weight <= MIN_SHARE.max(honest as f32) + 0.01, "{flood_weight} against {honest}");
        }
    }

    #[test]
    fn a_lone_supplier_counts_in_full_and_loses_its_oldest() {
        let alone = [("a", None); 40];
        assert_eq!((weights(&alone), next_to_evict(&alone)), (vec![1.0; 40], Some(0)));
    }
}
