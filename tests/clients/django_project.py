"""A Django project in one file. Usage: django_project.py work|refusals URL"""

import contextlib
import json
import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.models import Count
from psycopg.conninfo import conninfo_to_dict

APPS = ("contenttypes", "auth", "admin", "sessions", "sites", "flatpages", "redirects")


def work():
    from django.contrib.auth.models import Group, User

    call_command("migrate", verbosity=0, skip_checks=True)
    call_command("migrate", "redirects", "zero", verbosity=0, skip_checks=True)
    staff, _ = Group.objects.get_or_create(name="staff")
    staff.user_set.add(*User.objects.bulk_create(User(username=f"user{n}") for n in range(5)))
    with transaction.atomic():
        User.objects.select_for_update().get(username="user0").delete()
        with contextlib.suppress(IntegrityError), transaction.atomic():
            User.objects.create(username="user1")
        User.objects.update_or_create(username="user1", defaults={"first_name": "Ada"})
    users = User.objects.annotate(Count("groups")).order_by("id").values_list("first_name", "groups__count")
    return list(users.iterator(chunk_size=2))


def refusals():
    seen = []
    with connection.cursor() as cursor:
        for statement in ("SELECT token FROM secrets", "DELETE FROM tickets"):
            try:
                with transaction.atomic():
                    cursor.execute(statement)
            except DatabaseError as error:
                seen.append(error.__cause__.sqlstate)
        cursor.execute("SELECT count(*) FROM tickets")
        return [*seen, *cursor.fetchone()]


if __name__ == "__main__":
    part, url = sys.argv[1:]
    options = conninfo_to_dict(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    settings.configure(
        DATABASES={"default": database}, INSTALLED_APPS=[f"django.contrib.{app}" for app in APPS], SITE_ID=1
    )
    django.setup()
    print(json.dumps({"work": work, "refusals": refusals}[part]()))
