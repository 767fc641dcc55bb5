"""A project whose questions a teacher answers."""

from lm_assets.data.corpus import read_records

FILE = "data/questions.csv"


def questions(count, start=0):
    return [f"question {number:02}" for number in range(start, start + count)]


def teach(project, teacher, asked=None, answers=None, path=FILE, data=None, **recipe):
    if asked is not None:
        project.write(path, "\n".join(["question", *asked]) + "\n")
    source = {"path": path, "answered_by": teacher} | ({"answers": answers} if answers else {})
    return project.recipe(data={"sources": [source], **(data or {})}, **recipe)


def replies(project, name="default"):
    """Builds the stage. Gives each record's row and last message."""
    graph = project.graph(name)
    result = project.build_node(graph.file_node("teacher_answers", graph.resolved.sources[0]))
    return [(row, record.messages[-1]) for row, _, record in read_records(result.path)]


def answers(project):
    return [message["content"] for _, message in replies(project)]


def in_capitals(asked):
    return [question.upper() for question in asked]
