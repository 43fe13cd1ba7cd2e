//! Remembers a durable shard's recent orders, to tell a script's late acknowledgement from a mistyped one.

use shardwright_proto::{model::Step, stored::shard::Ordered};

use super::entry::Entry;

const EPOCHS_KEPT: usize = 6;
/// Stands for every step of its epoch, and of all earlier ones.
const FORGOTTEN: u32 = u32::MAX;

fn bit(step: Step) -> u32 {
    1 << i32::from(step)
}

impl Entry {
    /// Adds the pending orders to those remembered. `before` is the entry as it was last saved.
    pub fn remember_orders(&mut self, before: Option<&Entry>) {
        let mut ordered = std::mem::take(&mut self.ordered);
        if ordered.is_empty() {
            // What was ordered before level 2, or before a restore, was not recorded. An adopted holder got no order.
            let earlier = before.into_iter().flat_map(|it| {
                it.orders().map(|order| order.epoch).chain(it.holder.as_ref().map(|it| it.epoch))
            });
            ordered.extend(earlier.max().map(|epoch| Ordered { epoch, steps: FORGOTTEN }));
            ordered.extend(
                self.holder
                    .iter()
                    .filter(|_| before.is_none())
                    .map(|it| Ordered { epoch: it.epoch, steps: 0 }),
            );
        }
        for order in self.orders() {
            match ordered.binary_search_by_key(&order.epoch, |it| it.epoch) {
                Ok(place) => ordered[place].steps |= bit(order.step),
                Err(0) if ordered.first().is_some_and(|first| first.steps == FORGOTTEN) => {}
                Err(place) => ordered.insert(place, Ordered { epoch: order.epoch, steps: bit(order.step) }),
            }
        }
        if ordered.len() > EPOCHS_KEPT {
            ordered.drain(..ordered.len() - EPOCHS_KEPT);
            ordered[0].steps = FORGOTTEN;
        }
        self.ordered = ordered;
    }

    /// False only if it is certain that this step was never ordered at this epoch.
    pub fn may_have_ordered(&self, epoch: u64, step: Step) -> bool {
        let covers = |it: &Ordered| {
            it.steps & bit(step) != 0 && (it.epoch == epoch || it.steps == FORGOTTEN && it.epoch > epoch)
        };
        let is_unrecorded = self.ordered.is_empty() && (self.holder.is_some() || self.handoff.is_some());
        is_unrecorded || self.ordered.iter().any(covers)
    }
}
