"""Exams, their images, revisions and deliveries."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "exams",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("study_uid", sa.Text(), nullable=False),
        sa.Column("accession", sa.Text(), server_default="", nullable=False),
        sa.Column("patient_id", sa.Text(), server_default="", nullable=False),
        sa.Column("patient_name", sa.Text(), server_default="", nullable=False),
        sa.Column("study_date", sa.Text(), server_default="", nullable=False),
        sa.Column("sender", sa.Text(), server_default="", nullable=False),
        sa.Column("first_image_at", sa.Float(), nullable=False),
        sa.Column("last_image_at", sa.Float(), nullable=False),
        sa.Column("ignored", sa.Text()),
        sa.Column("due_at", sa.Float()),
        sa.Column("changes", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failed_tries", sa.Integer(), server_default="0", nullable=False),
        sa.Column("problem", sa.Text()),
        sa.Column("revision_id", sa.Integer()),
        sa.Column("images_deleted_at", sa.Float()),
        sa.PrimaryKeyConstraint("id", name="pk_exams"),
        sa.UniqueConstraint("study_uid", name="uq_exams_study_uid"),
    )
    op.create_index("ix_exams_accession", "exams", ["accession"])
    op.create_index("ix_exams_due", "exams", ["due_at"], sqlite_where=sa.text("due_at IS NOT NULL"))
    op.create_index("ix_exams_patient_id", "exams", ["patient_id"])
    op.create_index("ix_exams_spooled", "exams", ["last_image_at"], sqlite_where=sa.text("images_deleted_at IS NULL"))
    op.create_table(
        "failures",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.Column("last_at", sa.Float(), nullable=False),
        sa.Column("last_cause", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("kind", name="pk_failures"),
    )
    op.create_table(
        "heartbeats",
        sa.Column("part", sa.Text(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("part", name="pk_heartbeats"),
    )
    op.create_table(
        "rejections",
        sa.Column("study_uid", sa.Text(), nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), nullable=False),
        sa.Column("received_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("study_uid", "sop_instance_uid", name="pk_rejections"),
    )
    op.create_table(
        "requested_studies",
        sa.Column("study_uid", sa.Text(), nullable=False),
        sa.Column("requested_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("study_uid", name="pk_requested_studies"),
    )
    op.create_table(
        "senders",
        sa.Column("ae_title", sa.Text(), nullable=False),
        sa.Column("last_heard_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("ae_title", name="pk_senders"),
    )
    op.create_table(
        "images",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), nullable=False),
        sa.Column("patient_id", sa.Text(), server_default="", nullable=False),
        sa.Column("laterality", sa.Text()),
        sa.Column("projection", sa.Text()),
        sa.Column("is_standard_view", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("sender", sa.Text(), nullable=False),
        sa.Column("received_at", sa.Float(), nullable=False),
        sa.Column("file", sa.Text()),
        sa.Column("content", sa.Text()),
        sa.Column("crashes", sa.Integer(), server_default="0", nullable=False),
        sa.Column("has_moved", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("withdrawn_at", sa.Float()),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_images_exam_id"),
        sa.PrimaryKeyConstraint("id", name="pk_images"),
    )
    op.create_index("ix_images_exam_id", "images", ["exam_id"])
    op.create_index("ix_images_sop_instance_uid", "images", ["sop_instance_uid"])
    op.create_table(
        "revisions",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("patient_id", sa.Text(), server_default="", nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("superseded_at", sa.Float()),
        sa.Column("basis", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reasons", sa.JSON(), server_default="[]", nullable=False),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("score", sa.Float()),
        sa.Column("band", sa.Integer()),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("threshold", sa.Float(), nullable=False),
        sa.Column("is_addendum", sa.Boolean(), server_default="0", nullable=False),
        sa.Column("folder", sa.Text()),
        sa.Column("seconds", sa.JSON(), server_default="{}", nullable=False),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_revisions_exam_id"),
        sa.PrimaryKeyConstraint("id", name="pk_revisions"),
    )
    op.create_index("ix_revisions_exam_id", "revisions", ["exam_id"])
    op.create_index("ix_revisions_kept", "revisions", ["created_at"], sqlite_where=sa.text("folder IS NOT NULL"))
    op.create_table(
        "objects",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("revision_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sop_class_uid", sa.Text(), nullable=False),
        sa.Column("series_uid", sa.Text(), server_default="", nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), nullable=False),
        sa.Column("file", sa.Text()),
        sa.ForeignKeyConstraint(["revision_id"], ["revisions.id"], name="fk_objects_revision_id"),
        sa.PrimaryKeyConstraint("id", name="pk_objects"),
    )
    op.create_index("ix_objects_revision_id", "objects", ["revision_id"])
    op.create_index("ix_objects_sop_instance_uid", "objects", ["sop_instance_uid"])
    op.create_table(
        "deliveries",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("object_id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("next_attempt_at", sa.Float()),
        sa.Column("error", sa.Text()),
        sa.Column("sent_at", sa.Float()),
        sa.Column("delivered_at", sa.Float()),
        sa.Column("transaction_uid", sa.Text()),
        sa.Column("withdrawn_by", sa.Integer()),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_deliveries_exam_id"),
        sa.ForeignKeyConstraint(["object_id"], ["objects.id"], name="fk_deliveries_object_id"),
        sa.PrimaryKeyConstraint("id", name="pk_deliveries"),
    )
    op.create_index("ix_deliveries_exam_id", "deliveries", ["exam_id"])
    op.create_index("ix_deliveries_object_id", "deliveries", ["object_id"])
    op.create_index("ix_deliveries_queue", "deliveries", ["state", "destination", "next_attempt_at"])
    op.create_index(
        "ix_deliveries_transaction",
        "deliveries",
        ["transaction_uid"],
        sqlite_where=sa.text("transaction_uid IS NOT NULL"),
    )
