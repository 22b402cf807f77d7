//! The queries on the `users` and `tokens` tables.

use super::secrets::Digest;
use crate::clock::Millis;
use crate::store::Db;
use crate::{StoreError, values};
use foldhash::HashMap;

/// A user as stored.
#[derive(Clone, Default)]
pub struct UserRecord {
    pub id: i64,
    pub name: String,
    pub password_hash: Option<String>,
    pub email: Option<String>,
    pub display_name: Option<String>,
    pub roles: Vec<String>,
    pub created_at: Millis,
    pub tokens: Vec<TokenRecord>,
}

#[derive(Clone)]
pub struct TokenRecord {
    pub id: i64,
    pub label: Option<String>,
    pub created_at: Millis,
    /// Only a browser's session does.
    pub expires_at: Option<Millis>,
    pub digest: Digest,
}

type UserRow = (i64, String, Option<String>, Option<String>, Option<String>, String, Millis);
type TokenRow = (i64, i64, Vec<u8>, Option<String>, Millis, Option<Millis>);

macro_rules! select_users {
    ($rest:literal) => {
        concat!("SELECT id, name, password_hash, email, display_name, roles, created_at FROM users ", $rest)
    };
}
macro_rules! select_tokens {
    ($rest:literal) => {
        concat!("SELECT user_id, id, digest, label, created_at, expires_at FROM tokens ", $rest, " ORDER BY id")
    };
}

pub async fn all_users(db: &mut Db) -> Result<Vec<UserRecord>, StoreError> {
    assemble(db.fetch_all(select_users!(""), []).await?, db.fetch_all(select_tokens!(""), []).await?)
}

pub async fn user(db: &mut Db, name: &str) -> Result<Option<UserRecord>, StoreError> {
    let users: Vec<UserRow> = db.fetch_all(select_users!("WHERE name = ?"), values![name]).await?;
    let Some(&(id, ..)) = users.first() else { return Ok(None) };
    Ok(assemble(users, db.fetch_all(select_tokens!("WHERE user_id = ?"), values![id]).await?)?.pop())
}

fn assemble(users: Vec<UserRow>, tokens: Vec<TokenRow>) -> Result<Vec<UserRecord>, StoreError> {
    let mut by_user = HashMap::<i64, Vec<TokenRecord>>::default();
    for (user_id, id, digest, label, created_at, expires_at) in tokens {
        let digest = digest.try_into().map_err(|_| StoreError::new("a stored token is damaged"))?;
        by_user.entry(user_id).or_default().push(TokenRecord { id, label, created_at, expires_at, digest });
    }
    let record = |(id, name, password_hash, email, display_name, roles, created_at): UserRow| {
        let roles = serde_json::from_str(&roles).map_err(StoreError::new)?;
        let tokens = by_user.remove(&id).unwrap_or_default();
        Ok(UserRecord { id, name, password_hash, email, display_name, roles, created_at, tokens })
    };
    users.into_iter().map(record).collect()
}

pub async fn save_user(db: &mut Db, user: &UserRecord) -> Result<(), StoreError> {
    let sql = "INSERT INTO users (id, name, password_hash, email, display_name, roles, created_at) VALUES (?, ?, ?, ?, ?, ?, ?)
               ON CONFLICT (id) DO UPDATE
               SET password_hash = excluded.password_hash, email = excluded.email,
                   display_name = excluded.display_name, roles = excluded.roles";
    let roles = serde_json::to_string(&user.roles).map_err(StoreError::new)?;
    let UserRecord { id, name, password_hash, email, display_name, created_at, .. } = user.clone();
    db.execute(sql, values![id, name, password_hash, email, display_name, roles, created_at]).await.map(drop)
}

pub async fn delete_user(db: &mut Db, id: i64) -> Result<(), StoreError> {
    db.execute("DELETE FROM tokens WHERE user_id = ?", values![id]).await?;
    db.execute("DELETE FROM users WHERE id = ?", values![id]).await.map(drop)
}

pub async fn has_other_admin(db: &mut Db, id: i64) -> Result<bool, StoreError> {
    let rows: Vec<(String,)> = db.fetch_all("SELECT DISTINCT roles FROM users WHERE id <> ?", values![id]).await?;
    let roles = rows.iter().filter_map(|(roles,)| serde_json::from_str::<Vec<String>>(roles).ok());
    Ok(roles.flatten().any(|role| role == super::ADMIN))
}

pub async fn add_token(db: &mut Db, user_id: i64, token: &TokenRecord) -> Result<(), StoreError> {
    let sql = "INSERT INTO tokens (id, user_id, digest, label, created_at, expires_at) VALUES (?, ?, ?, ?, ?, ?)";
    db.execute(
        sql,
        values![token.id, user_id, &token.digest[..], token.label.clone(), token.created_at, token.expires_at],
    )
    .await
    .map(drop)
}

/// Its id, its user's name and its end.
pub async fn first_session_to_end(db: &mut Db) -> Result<Option<(i64, String, Millis)>, StoreError> {
    let sql = "SELECT t.id, name, expires_at FROM tokens t JOIN users u ON u.id = user_id WHERE expires_at IS NOT NULL ORDER BY expires_at LIMIT 1";
    db.fetch_optional(sql, []).await
}

pub async fn delete_token(db: &mut Db, id: i64) -> Result<(), StoreError> {
    db.execute("DELETE FROM tokens WHERE id = ?", values![id]).await.map(drop)
}
