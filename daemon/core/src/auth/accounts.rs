//! Changes to users and tokens, made in the writer.

use super::hashes::Hash;
use super::sql::{self, TokenRecord, UserRecord};
use super::{ADMIN, Auth, SESSION_LIFETIME, SignOut, check_name, secrets};
use crate::clock::{self, Millis};
use crate::config::nearest;
use crate::store::{Keeper, Note, Store, Unit, Writer};
use crate::{Error, Refusal, RefusalKind, StoreError};
use async_trait::async_trait;

const NAME: &str = "accounts";
const MAX_SESSIONS: usize = 100;
const MAX_TOKENS: usize = 10_000;
const MAX_TEXT_BYTES: usize = 256;

/// What to change about a user. `None` leaves a field alone, and `Some(None)` clears it.
#[derive(Default)]
pub(crate) struct UserChange {
    pub password_hash: Option<Option<String>>,
    pub email: Option<Option<String>>,
    pub display_name: Option<Option<String>>,
    pub roles: Option<Vec<String>>,
    pub must_be_new: bool,
    pub must_exist: bool,
    /// The session that outlasts a new password.
    pub own_session: Option<secrets::Digest>,
}

#[derive(serde::Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImportedUser {
    name: String,
    /// Argon2id, bcrypt, or Mosquitto's `$6$` or `$7$`.
    password_hash: Option<String>,
    roles: Vec<String>,
    /// ntfy's, as they are.
    #[serde(default)]
    tokens: Vec<String>,
}

pub(crate) struct Accounts(pub Auth);

#[async_trait]
impl Keeper for Accounts {
    fn name(&self) -> &'static str {
        NAME
    }

    /// The note is the name of a user who has changed.
    async fn catch_up(&mut self, unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        let name: String = note.read()?;
        let user = sql::user(&mut unit.db, &name).await?;
        self.0.change(|directory| match user {
            Some(user) => directory.put(user),
            None => directory.remove(&name),
        });
        Ok(())
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let records = sql::all_users(&mut unit.db).await?;
        self.0.change(|directory| directory.replace_all(records));
        Ok(())
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let Some((id, name, end)) = sql::first_session_to_end(&mut unit.db).await? else { return Ok(None) };
        if end <= unit.now() {
            Error::split(self.remove_token(unit, &name, id).await)?.map_err(StoreError::new)?;
        }
        Ok(Some(end))
    }
}

impl Accounts {
    /// Returns the user, and whether they are new.
    pub async fn put_user(&self, unit: &mut Unit, name: &str, change: UserChange) -> Result<(UserRecord, bool), Error> {
        check_name(name, "user")?;
        let (mut user, new) = match sql::user(&mut unit.db, name).await? {
            Some(_) if change.must_be_new => return Err(Refusal::conflict(format!("the user {name:?} exists")).into()),
            Some(user) => (user, false),
            None if change.must_exist => return Err(no_such_user(name).into()),
            None => (UserRecord { name: name.into(), created_at: unit.now(), ..UserRecord::default() }, true),
        };
        if let Some(mut roles) = change.roles {
            roles.sort();
            roles.dedup();
            roles.iter().try_for_each(|role| self.check_role(role))?;
            if !roles.iter().any(|role| role == ADMIN) {
                check_not_last_admin(unit, &user).await?;
            }
            user.roles = roles;
        }
        if let Some(email) = change.email {
            email.as_deref().map(check_email).transpose()?;
            user.email = email;
        }
        if let Some(name) = change.display_name {
            name.as_deref().map(|name| check_text(name, "a display name")).transpose()?;
            user.display_name = name;
        }
        if let Some(hash) = change.password_hash.filter(|hash| *hash != user.password_hash) {
            user.password_hash = hash;
            for session in user
                .tokens
                .extract_if(.., |token| token.expires_at.is_some() && Some(token.digest) != change.own_session)
            {
                sql::delete_token(&mut unit.db, session.id).await?;
            }
            let own = user.tokens.iter().find(|token| Some(token.digest) == change.own_session);
            if !new {
                unit.sign_out(user.id, SignOut::AllBut(own.map(|token| token.id)));
            }
        }
        if new {
            user.id = unit.next_id();
        }
        sql::save_user(&mut unit.db, &user).await?;
        self.show_after_commit(unit, user.clone());
        Ok((user, new))
    }

    /// Returns whether they are new.
    pub async fn import(&self, unit: &mut Unit, imported: ImportedUser) -> Result<bool, Error> {
        let ImportedUser { name, password_hash, mut roles, tokens } = imported;
        check_name(&name, "user")?;
        roles.iter().try_for_each(|role| check_name(role, "role"))?;
        roles.sort();
        roles.dedup();
        if password_hash.as_deref().is_some_and(|hash| Hash::parse(hash).is_none()) {
            return Err(Refusal::invalid("the password is not hashed in a known way").into());
        }
        if tokens.len() > MAX_TOKENS || !tokens.iter().all(|token| secrets::is_token(token.as_bytes())) {
            return Err(
                Refusal::invalid(format!("a user has at most {MAX_TOKENS} tokens, each as ntfy makes them")).into()
            );
        }
        match sql::user(&mut unit.db, &name).await? {
            Some(user) if (&user.password_hash, &user.roles) == (&password_hash, &roles) => return Ok(false),
            Some(_) => {
                return Err(Refusal::conflict(
                    "a user of this name exists with another password or other roles, and was left alone",
                )
                .into());
            }
            None => unit.check_room()?,
        }
        let mut user = UserRecord {
            id: unit.next_id(),
            name,
            password_hash,
            roles,
            created_at: unit.now(),
            ..UserRecord::default()
        };
        sql::save_user(&mut unit.db, &user).await?;
        for token in tokens {
            let digest = secrets::token_digest(token.as_bytes());
            let token = TokenRecord {
                id: unit.next_id(),
                label: Some("imported".into()),
                created_at: unit.now(),
                expires_at: None,
                digest,
            };
            sql::add_token(&mut unit.db, user.id, &token).await?;
            user.tokens.push(token);
        }
        self.show_after_commit(unit, user);
        Ok(true)
    }

    pub async fn remove_user(writer: &mut Writer, name: &str) -> Result<(), Error> {
        let (accounts, unit) = writer.keeper::<Accounts>();
        let user = existing(unit, name).await?;
        check_not_last_admin(unit, &user).await?;
        sql::delete_user(&mut unit.db, user.id).await?;
        let auth = accounts.0.clone();
        unit.tell(NAME, || name);
        unit.after_commit(move || auth.change(|directory| directory.remove(&user.name)));
        Ok(writer.erase_user(user.id).await?)
    }

    /// Returns the token's record and the token itself, which is stored nowhere.
    pub async fn add_token(
        &self,
        unit: &mut Unit,
        name: &str,
        label: Option<String>,
    ) -> Result<(TokenRecord, String), Error> {
        self.add_login(unit, name, label, None).await
    }

    /// Past their limit, the user's oldest session gives way.
    pub async fn add_session(&self, unit: &mut Unit, name: &str, from: std::net::IpAddr) -> Result<String, Error> {
        let sessions =
            Vec::from_iter(existing(unit, name).await?.tokens.into_iter().filter(|token| token.expires_at.is_some()));
        if sessions.len() >= MAX_SESSIONS {
            self.remove_token(unit, name, sessions[0].id).await?;
        }
        let end = clock::after(unit.now(), SESSION_LIFETIME);
        unit.wake_at::<Self>(end);
        Ok(self.add_login(unit, name, Some(format!("a browser at {from}")), Some(end)).await?.1)
    }

    async fn add_login(
        &self,
        unit: &mut Unit,
        name: &str,
        label: Option<String>,
        expires_at: Option<Millis>,
    ) -> Result<(TokenRecord, String), Error> {
        label.as_deref().map(|label| check_text(label, "a label")).transpose()?;
        let mut user = existing(unit, name).await?;
        if user.tokens.len() >= MAX_TOKENS {
            return Err(Refusal::new(RefusalKind::Full, format!("a user has at most {MAX_TOKENS} tokens")).into());
        }
        let secret = secrets::new_token();
        let digest = secrets::token_digest(secret.as_bytes());
        let token = TokenRecord { id: unit.next_id(), label, created_at: unit.now(), expires_at, digest };
        sql::add_token(&mut unit.db, user.id, &token).await?;
        user.tokens.push(token.clone());
        self.show_after_commit(unit, user);
        Ok((token, secret))
    }

    pub async fn revoke_token(&self, unit: &mut Unit, name: &str, id: i64) -> Result<(), Error> {
        let user_id = self.remove_token(unit, name, id).await?;
        unit.sign_out(user_id, SignOut::One(id));
        Ok(())
    }

    /// Returns the user's id.
    async fn remove_token(&self, unit: &mut Unit, name: &str, id: i64) -> Result<i64, Error> {
        let mut user = existing(unit, name).await?;
        let index = user.tokens.iter().position(|token| token.id == id);
        user.tokens.remove(index.ok_or_else(|| Refusal::not_found(format!("the user {name:?} has no token {id}")))?);
        sql::delete_token(&mut unit.db, id).await?;
        let user_id = user.id;
        self.show_after_commit(unit, user);
        Ok(user_id)
    }

    fn show_after_commit(&self, unit: &mut Unit, user: UserRecord) {
        let auth = self.0.clone();
        unit.tell(NAME, || &user.name);
        unit.after_commit(move || auth.change(|directory| directory.put(user)));
    }

    fn check_role(&self, role: &str) -> Result<(), Refusal> {
        let names = self.0.role_names();
        if names.iter().any(|name| name == role) {
            return Ok(());
        }
        let hint = nearest(role, names.iter().map(String::as_str));
        Err(Refusal::invalid(format!("there is no role {role:?}{hint}")))
    }
}

/// Returns the new token.
pub async fn create_token(store: &Store, user: String, label: Option<String>) -> Result<String, Error> {
    let created = store.write_with(|accounts: &mut Accounts, unit| {
        Box::pin(async move { Ok(accounts.add_token(unit, &user, label).await?.1) })
    });
    created.await
}

pub fn no_such_user(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no user {name:?}"))
}

async fn existing(unit: &mut Unit, name: &str) -> Result<UserRecord, Error> {
    check_name(name, "user")?;
    Ok(sql::user(&mut unit.db, name).await?.ok_or_else(|| no_such_user(name))?)
}

async fn check_not_last_admin(unit: &mut Unit, user: &UserRecord) -> Result<(), Error> {
    if user.roles.iter().any(|role| role == ADMIN) && !sql::has_other_admin(&mut unit.db, user.id).await? {
        return Err(Refusal::conflict(format!("{:?} is the only admin; make another one first", user.name)).into());
    }
    Ok(())
}

fn check_text(text: &str, what: &str) -> Result<(), Refusal> {
    if text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        return Err(Refusal::invalid(format!("{what} has at most {MAX_TEXT_BYTES} bytes and no control characters")));
    }
    Ok(())
}

fn check_email(email: &str) -> Result<(), Refusal> {
    check_text(email, "an email address")?;
    match email.rsplit_once('@') {
        Some((local, domain)) if !local.is_empty() && !domain.is_empty() && !email.contains([' ', '<', '>', ',']) => {
            Ok(())
        }
        _ => Err(Refusal::invalid(format!("{email:?} is not an email address such as ana@example.org"))),
    }
}
