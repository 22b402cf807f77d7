//! The users in memory, as last committed.

use super::jwt::Claims;
use super::principal::{ANONYMOUS_ID, Credential, Principal, User};
use super::roles::{ANONYMOUS, Rights, Roles};
use super::secrets::Digest;
use super::sql::UserRecord;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(super) struct Password {
    pub hash: String,
    pub credential: Arc<Credential>,
    /// The fingerprint of the right password, once somebody has given it.
    pub known: Mutex<Option<Digest>>,
}

pub(super) struct Account {
    pub user: Arc<User>,
    pub record: UserRecord,
    pub password: Option<Arc<Password>>,
}

pub(super) struct Directory {
    pub roles: Roles,
    pub anonymous: Arc<User>,
    pub accounts: BTreeMap<String, Account>,
    pub by_id: HashMap<i64, Arc<User>>,
    /// The ids of those who have each role.
    pub members: HashMap<String, BTreeSet<i64>>,
    pub tokens: HashMap<Digest, (Arc<User>, Arc<Credential>)>,
    /// The JWTs that are in use.
    pub jwts: HashMap<Digest, (Principal, Arc<Claims>)>,
    /// Users with the same roles share their rights.
    rights: HashMap<Vec<String>, Arc<Rights>>,
}

impl Directory {
    pub fn new(roles: Roles) -> Self {
        let (accounts, by_id, members, tokens, jwts, rights) = Default::default();
        let mut directory = Directory {
            roles,
            anonymous: User::new(ANONYMOUS_ID, "", Arc::default()),
            accounts,
            by_id,
            members,
            tokens,
            jwts,
            rights,
        };
        directory.by_id.insert(ANONYMOUS_ID, directory.anonymous.clone());
        directory.apply_roles();
        directory
    }

    /// Gives every user the rights that the roles now stand for.
    pub fn apply_roles(&mut self) {
        self.rights.clear();
        self.anonymous.rights.store(Arc::new(self.roles.rights(&[ANONYMOUS.into()])));
        self.anonymous.existence.set_revoked(self.roles.get(ANONYMOUS).is_none());
        for account in self.accounts.values() {
            grant(&mut self.rights, &self.roles, account);
        }
    }

    /// Takes in a new or changed user, and revokes the logins that rested on what is gone.
    pub fn put(&mut self, record: UserRecord) {
        if self.accounts.get(&record.name).is_some_and(|account| account.user.id != record.id) {
            self.remove(&record.name);
        }
        let new = || User::new(record.id, &record.name, self.anonymous.owners.clone());
        let user = self.by_id.entry(record.id).or_insert_with(new).clone();
        user.display_name.store(record.display_name.clone().map(Arc::new));
        user.email.store(record.email.clone().map(Arc::new));
        let account = self.accounts.entry(record.name.clone());
        let account = account.or_insert_with(|| Account { user, record: UserRecord::default(), password: None });

        let kept: HashSet<_> = record.tokens.iter().map(|token| token.digest).collect();
        for gone in account.record.tokens.iter().filter(|token| !kept.contains(&token.digest)) {
            self.tokens.remove(&gone.digest).inspect(|(_, credential)| credential.set_revoked(true));
        }
        for token in &record.tokens {
            // A session can do what the password can.
            let credential =
                || if token.expires_at.is_some() { Credential::for_password() } else { Credential::default() };
            self.tokens.entry(token.digest).or_insert_with(|| (account.user.clone(), Arc::new(credential())));
        }
        if account.record.password_hash != record.password_hash {
            account.password.take().inspect(|old| old.credential.set_revoked(true));
            account.password = record.password_hash.clone().map(|hash| {
                Arc::new(Password { hash, credential: Arc::new(Credential::for_password()), known: Mutex::default() })
            });
        }
        if account.record.is_open_to_jwt() && !record.is_open_to_jwt() {
            let logins = self.jwts.values().filter(|(principal, _)| principal.user.id == record.id);
            logins.flat_map(|(principal, _)| &principal.credential).for_each(|it| it.set_revoked(true));
        }
        leave_roles(&mut self.members, &account.record);
        record.roles.iter().for_each(|role| _ = self.members.entry(role.clone()).or_default().insert(record.id));
        account.record = record;
        grant(&mut self.rights, &self.roles, account);
    }

    pub fn remove(&mut self, name: &str) {
        let Some(account) = self.accounts.remove(name) else { return };
        account.user.existence.set_revoked(true);
        leave_roles(&mut self.members, &account.record);
        self.by_id.remove(&account.user.id);
        for token in &account.record.tokens {
            self.tokens.remove(&token.digest);
        }
    }

    /// Makes the directory hold exactly these users.
    pub fn replace_all(&mut self, records: Vec<UserRecord>) {
        let names: HashSet<_> = records.iter().map(|record| &record.name).collect();
        let gone: Vec<_> = self.accounts.keys().filter(|name| !names.contains(name)).cloned().collect();
        gone.iter().for_each(|name| self.remove(name));
        records.into_iter().for_each(|record| self.put(record));
    }
}

fn leave_roles(members: &mut HashMap<String, BTreeSet<i64>>, user: &UserRecord) {
    user.roles.iter().for_each(|role| _ = members.get_mut(role).map(|ids| ids.remove(&user.id)));
}

fn grant(shared: &mut HashMap<Vec<String>, Arc<Rights>>, roles: &Roles, account: &Account) {
    let names = &account.record.roles;
    account.user.rights.store(shared.entry(names.clone()).or_insert_with(|| Arc::new(roles.rights(names))).clone());
}
