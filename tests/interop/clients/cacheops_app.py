"""Drives django-cacheops against the address given. Django is set up once, so this is a program."""

import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction

settings.configure(
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "cacheops"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHEOPS_REDIS=f"redis://{sys.argv[1]}/1",
    CACHEOPS={"auth.*": {"ops": "all", "timeout": 3600, "lock": True}},
    CACHEOPS_INSIDEOUT=sys.argv[2] == "inside-out",
    DEBUG=True,
)
django.setup()
call_command("migrate", verbosity=0)


def main():
    from cacheops import invalidate_model
    from django.contrib.auth.models import Group, User

    def names(**condition):
        """The users' names, and whether they came from the cache."""
        before = len(connection.queries)
        found = sorted(user.username for user in User.objects.filter(**condition))
        return found, len(connection.queries) == before

    ann, bob = User.objects.create(username="ann", is_staff=True), User(username="bob")
    assert [names(is_staff=True), names(is_staff=True)] == [(["ann"], False), (["ann"], True)]
    bob.save()
    assert names(is_staff=True) == (["ann"], True)
    with transaction.atomic():
        bob.is_staff = True
        bob.save()
    assert names(is_staff=True) == (["ann", "bob"], False)
    editors = Group.objects.create(name="editors")
    assert names(groups=editors) == ([], False)
    ann.groups.add(editors)
    assert [names(groups=editors), names(groups=editors)] == [(["ann"], False), (["ann"], True)]
    invalidate_model(User)
    assert names(groups=editors) == (["ann"], False)
    print("done")


main()
