//! Who a connection is.

use std::sync::Arc;

use bytes::Bytes;
use shardwright_redis::acl::User;

use crate::node::StoreSettings;

pub(super) const DEFAULT_USER: &str = "default";

#[derive(Clone)]
pub(super) struct Login {
    pub name: String,
    password: Bytes,
    /// Absent if it may do anything.
    pub user: Option<Arc<User>>,
}

impl Login {
    /// The store's own password is the default user's, beside any in the file of users. If there is such a file and it
    /// does not list the default user, only that password admits it.
    pub fn attempt(settings: &StoreSettings, name: &[u8], password: &[u8]) -> Option<Self> {
        let name = str::from_utf8(name).ok()?;
        let user = settings.users.as_ref().and_then(|users| users.get().get(name).cloned());
        let own = settings.passwords.as_ref().filter(|_| name == DEFAULT_USER);
        let has_own = own.is_some_and(|all| all.get().iter().any(|it| it.matches(password)));
        let is_admitted = match &user {
            Some(user) => user.is_on && (has_own || user.takes(password) || (user.is_open && own.is_none())),
            None => has_own || (name == DEFAULT_USER && own.is_none() && settings.users.is_none()),
        };
        is_admitted.then(|| Self { name: name.to_owned(), password: password.to_vec().into(), user })
    }

    /// Whether it would be admitted now, with the same permissions.
    pub fn is_current(&self, settings: &StoreSettings) -> bool {
        let permissions = |login: &Self| login.user.as_ref().map(|user| user.permissions());
        Self::attempt(settings, self.name.as_bytes(), &self.password)
            .is_some_and(|now| permissions(&now) == permissions(self))
    }
}
