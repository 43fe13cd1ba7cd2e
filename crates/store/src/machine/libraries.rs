//! The libraries whose functions FCALL can call. Like scripts, they belong to the group.

use std::collections::BTreeSet;

use prost::Message;
use shardwright_redis::{data::layout, limits::MAX_FUNCTIONS, pb::Function};
use shardwright_replica::Txn;

use super::state::State;
use crate::pb::{Library, LibraryChange, library_change::OnConflict};

const MAX_BYTES: usize = 16 << 20;

type Libraries = imbl::OrdMap<String, Library>;

impl State {
    /// A function's name is in any letter case.
    pub fn function(&self, name: &[u8]) -> Option<(&Library, &Function)> {
        let mut all =
            self.libraries.values().flat_map(|library| library.functions.iter().map(move |it| (library, it)));
        all.find(|(_, function)| name.eq_ignore_ascii_case(function.name.as_bytes()))
    }

    /// The libraries that there would be after `change`, or the error. A change can be made twice.
    pub fn libraries_after(&self, change: &LibraryChange) -> Result<Libraries, String> {
        let mut all = if change.flush { Libraries::new() } else { self.libraries.clone() };
        all.remove(&change.delete);
        for library in &change.load {
            match (all.get(&library.name).filter(|old| old.digest != library.digest), change.on_conflict()) {
                (Some(_), OnConflict::Refuse) => {
                    return Err(format!("ERR Library '{}' already exists", library.name));
                }
                (Some(_), OnConflict::Keep) => {}
                // A slice would keep its whole message in memory.
                _ => {
                    _ = all.insert(
                        library.name.clone(),
                        Library { source: library.source.to_vec().into(), ..library.clone() },
                    )
                }
            }
        }
        let mut names = BTreeSet::new();
        if let Some(twice) =
            all.values().flat_map(|it| &it.functions).find(|it| !names.insert(it.name.to_lowercase()))
        {
            return Err(format!("ERR Function {} already exists", twice.name));
        }
        if names.len() > MAX_FUNCTIONS || all.values().map(Message::encoded_len).sum::<usize>() > MAX_BYTES {
            return Err(
                "ERR the limit is 1,000 functions, of 16 MiB in all; remove some with FUNCTION DELETE"
                    .to_owned(),
            );
        }
        Ok(all)
    }

    pub(super) fn change_libraries(
        &mut self,
        txn: &mut Txn,
        change: &LibraryChange,
    ) -> Result<(), &'static str> {
        let after =
            self.libraries_after(change).or(Err("the libraries have changed meanwhile; try again"))?;
        let row = |name: &String| [layout::LIBRARIES, name.as_bytes()].concat();
        self.libraries
            .keys()
            .filter(|name| !after.contains_key(*name))
            .for_each(|name| txn.delete(row(name)));
        for (name, library) in after.iter().filter(|&(name, it)| self.libraries.get(name) != Some(it)) {
            txn.put(row(name), library.encode_to_vec());
        }
        self.libraries = after;
        Ok(())
    }
}
